"""Samples where each thread's time goes: ticks and checks for every process, and looks where they are needed."""
