"""The optimizers. Import them from `longstride`; these modules are private."""
