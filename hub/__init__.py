"""The message hub, which exchanges messages with other agents over pulse/1.0. It never imports Prefect."""
