"""`tvm-ext python` puts this folder on PYTHONPATH, where Python finds its `sitecustomize`."""
