"""The processes of `serve`: the engine, its guardian, the hold on its clients, and the ready file."""
