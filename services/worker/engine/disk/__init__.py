"""The prefix cache on disk. `cache.py` is what the engine sees, and `shared/prefix_folder.py` has the folder."""
