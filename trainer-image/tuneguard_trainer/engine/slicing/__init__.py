"""Deals a step's rows to the ranks and cuts them into slices. Every rank works out all ranks' slices by itself."""
