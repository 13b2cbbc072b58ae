"""The adapters to Keras 3 and to `OptimizerV2`, and work with stock optimizers and layers."""
