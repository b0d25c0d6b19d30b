"""Jobs: functions that the server repeats by itself. See protos/outboard/v1/jobs.proto."""
