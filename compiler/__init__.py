"""From a model to lowered kernels. `pipeline` lists the passes."""
