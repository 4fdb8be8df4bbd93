"""Every use of a private Lightning name. Each has a contract test in tests/internals."""
