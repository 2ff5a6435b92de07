"""Saving and loading in a running job: agreement between ranks, staging, retention and devices."""
