"""The four services. Each imports `shared` and `cython_ext`, never another service."""
