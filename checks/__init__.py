"""The check interface, the kinds by subject, and the readers and kernels that they use."""
