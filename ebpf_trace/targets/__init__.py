"""Whom to trace: processes, their mapped files, ranks and jobs."""
