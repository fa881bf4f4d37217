"""The two IRs and what describes them: dtypes, op schemas, instructions and targets."""
