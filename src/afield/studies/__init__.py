"""Many runs: cross-validation, plans and sweeps, model selection and tables."""
