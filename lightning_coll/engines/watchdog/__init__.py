"""Detects hangs and deaths, names the rank and the line, and ends the job.

Each rank's thread posts a *heartbeat* to the job's store twice a second. One rank, the *leader*, reads them all and, if
it diagnoses a fault, reports it and posts an *alert* on which the others act. A rank that cannot reach the store goes
by what it knows. Nothing here uses a collective once the ranks are connected.

Heartbeats stop whether a rank is frozen or dead. It is known to be dead when a rank on the same host finds its process
gone, when a collective breaks, or, for rank 0, when the store closes before its last heartbeat.
"""
