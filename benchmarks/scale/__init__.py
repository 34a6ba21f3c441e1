"""What the controller and the guard cost, and how soon a failure is answered, on a real API server."""
