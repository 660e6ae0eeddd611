CONFIG = """
[checks]
site = { type = "http", url = "https://localhost/health", depends_on = "app" }
certificate = { type = "tls", host = "127.0.0.1" }
app = { type = "tcp", host = "127.0.0.1", port = 8000, depends_on = "db" }
db = { type = "systemd", units = "postgresql.service" }
db-log = { type = "log", units = "postgresql", service = "storage" }
disk = { type = "disk", service = "storage" }
memory = { type = "memory" }
remote = { type = "tcp", host = "127.0.0.2", port = 8000 }
"""


def test_checks_are_related_by_dependency_service_port_and_unit(simulate):
    relations = simulate(CONFIG).runtime.resolved.relations
    assert relations.get_related("certificate") == {"site", "app", "db", "db-log", "disk"}
    assert relations.get_dependencies("site") == ["app", "db"]
    assert relations.get_related("memory") == relations.get_related("remote") == set()
    assert "memory" in relations.get_same_host("site")
    assert relations.get_same_host("remote") == relations.get_related("undefined") == set()
