"""Takes two subjects through the checks and the policy to a report."""
