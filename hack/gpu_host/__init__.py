"""Takes Tuneguard to a GPU host that has no network. docs/gpu.md says how."""
