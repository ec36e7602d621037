"""Questions about tensors, equations, padding and signatures, shared by frontends and passes."""
