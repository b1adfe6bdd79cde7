"""What the other layers speak of: subjects, runtimes, observations, findings and the report."""
