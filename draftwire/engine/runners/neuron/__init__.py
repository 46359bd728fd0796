"""AWS Neuron through NxD Inference. Experimental: nothing here has been compiled for Neuron or run on it."""
