"""The commands that an operator runs on a box, and the process behind `outboard.embedded()`.

A thin client lists these commands too, and lacks the server's dependencies. So each command
imports the rest of the server only after `server_extra.require()`.
"""
