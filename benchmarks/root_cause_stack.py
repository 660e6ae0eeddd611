"""A real nginx, application and PostgreSQL on loopback, with steady traffic. It needs root, for a tmpfs."""

import itertools
import signal
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psycopg
import trustme
from benchmark_harness import FakeServer, find_free_port, wait_until

from support.postgres_server import PostgresServer

REQUEST_INTERVAL_S = 1

_NGINX_CONFIG = """\
daemon off;
pid {directory}/nginx.pid;
error_log {directory}/nginx-error.log;
events {{}}
http {{
    access_log {directory}/nginx-access.log;
    server {{
        listen 127.0.0.1:{site_port} ssl;
        ssl_certificate {directory}/site.pem;
        ssl_certificate_key {directory}/site.pem;
        location / {{
            proxy_pass http://127.0.0.1:{app_port};
            proxy_read_timeout 8s;
        }}
    }}
}}
"""
_APP_CONFIG = """\
port = {app_port}
database_url = "{database_url}"
data_directory = "{directory}/data"
flag_directory = "{directory}/flags"
"""
_PULSE_CHECKS = """
[checks]
site = {{ type = "http", service = "shop", url = "{site_url}/health", ca_file = "{directory}/ca.pem" }}
app = {{ type = "http", service = "shop", url = "http://127.0.0.1:{app_port}/health" }}
db = {{ type = "tcp", service = "shop", host = "127.0.0.1", port = {database_port} }}
nginx = {{
    type = "process", service = "shop", pidfile = "{directory}/nginx.pid",
    config_files = ["{directory}/nginx.conf"],
}}
app-process = {{
    type = "process", service = "shop", matches = "root_cause_app.py {directory}/", max_memory = "150 MB",
    config_files = ["{directory}/app.toml"],
}}
data-disk = {{ type = "disk", service = "shop", paths = ["{directory}/data"] }}
nginx-log = {{ type = "log", service = "shop", path = "{directory}/nginx-*.log" }}
app-log = {{ type = "log", service = "shop", path = "{directory}/app.log" }}
db-log = {{ type = "log", service = "shop", path = "{database_log}" }}
wiki = {{ type = "http", url = "{wiki_url}" }}
"""


class ShopStack(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory = Path(directory)
        self.site_port, self.app_port = find_free_port(), find_free_port()
        self.site_url = f"https://127.0.0.1:{self.site_port}"
        self.authority = trustme.CA()
        self.app = self.nginx = None

    def start(self):
        for name in ("data", "flags"):
            (self.directory / name).mkdir()
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", self.directory / "data"], check=True
        )
        self.callback(subprocess.run, ["umount", "--lazy", self.directory / "data"])
        self.database = self.enter_context(PostgresServer(durable=False))
        self.database.execute_sql("CREATE ROLE shop LOGIN PASSWORD 'shop-secret-1'")
        self.admin_url = self.database.create_database("OWNER shop")
        self.database_url = f"postgresql://shop:shop-secret-1@{self.admin_url.partition('@')[2]}"
        with psycopg.connect(self.database_url) as db:
            db.execute("CREATE TABLE orders (id serial); CREATE TABLE products (name text)")
        self.wiki = self.enter_context(FakeServer())
        self.authority.cert_pem.write_to_path(self.directory / "ca.pem")
        self.restore_files()
        self.callback(self._stop_processes)
        self.restart_app()
        self.start_nginx()
        stop_traffic = threading.Event()
        threading.Thread(target=self._send_traffic, args=[stop_traffic], daemon=True).start()
        self.callback(stop_traffic.set)

    def format_checks(self):
        """Return the checks of pulse.toml, as a user would write them in ten minutes."""
        database = {"database_port": self.database.port, "database_log": self.database.directory / "log"}
        return _PULSE_CHECKS.format(**vars(self), **database, wiki_url=self.wiki.url)

    def restore_files(self):
        """Write the working configuration, where it differs."""
        for name, template in (("nginx.conf", _NGINX_CONFIG), ("app.toml", _APP_CONFIG)):
            file, text = self.directory / name, template.format(**vars(self))
            if not file.exists() or file.read_text() != text:
                file.write_text(text)
        self.write_certificate()

    def write_certificate(self, host="127.0.0.1", **validity):
        certificate = self.authority.issue_cert(host, **validity)
        certificate.private_key_and_cert_chain_pem.write_to_path(self.directory / "site.pem")

    def edit_file(self, name, old, new):
        file = self.directory / name
        file.write_text(file.read_text().replace(old, new))

    def execute_sql(self, statement):
        with psycopg.connect(self.admin_url, autocommit=True) as db:
            db.execute(statement)

    def restart_app(self):
        if self.app:
            self.app.kill()
            self.app.wait()
        command = [sys.executable, Path(__file__).with_name("root_cause_app.py"), self.directory / "app.toml"]
        with (self.directory / "app.log").open("a") as log:
            self.app = subprocess.Popen(command, stdout=log, stderr=log)
        wait_until(lambda: _is_listening(f"http://127.0.0.1:{self.app_port}/products"), 60)

    def start_nginx(self):
        log_option = ["-e", self.directory / "nginx-error.log"]
        self.nginx = subprocess.Popen(["nginx", *log_option, "-c", self.directory / "nginx.conf"])
        wait_until(lambda: _is_listening(f"{self.site_url}/products"), 60)

    def reload_nginx(self):
        self.nginx.send_signal(signal.SIGHUP)

    def _stop_processes(self):
        if self.nginx:
            self.nginx.terminate()
        if self.app:
            self.app.kill()

    def _send_traffic(self, stop):
        context = ssl.create_default_context(cafile=self.directory / "ca.pem")
        with httpx.Client(verify=context, timeout=10, trust_env=False) as client:
            for path in itertools.cycle(["/products", "/checkout"]):
                if stop.wait(REQUEST_INTERVAL_S):
                    return
                with suppress(httpx.HTTPError):
                    client.get(self.site_url + path)


def _is_listening(url):
    with suppress(httpx.HTTPError):
        return httpx.get(url, verify=False, trust_env=False)
    return False
