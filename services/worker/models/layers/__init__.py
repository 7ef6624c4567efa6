"""The layers that families are made of. Each loads its weights when it is made, and calls kernels when it is called."""
