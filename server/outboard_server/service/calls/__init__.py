"""One module for each service in protos/. The server serves every `Service` defined here."""
