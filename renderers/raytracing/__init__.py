"""An analytic ray tracer for CLEVR's studio. Only ``tracer`` and ``studio`` load without numba."""
