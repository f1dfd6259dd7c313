"""Other frameworks' schedules under their own names, one module for each framework."""

from longstride.schedules.presets import ignite, mlperf, optax, tensorflow, timm, torch, transformers, xla

__all__ = ["ignite", "mlperf", "optax", "tensorflow", "timm", "torch", "transformers", "xla"]
