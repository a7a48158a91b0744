"""Matrix products for a mixture of experts."""
