"""The shop application of the root-cause benchmark. Usage: root_cause_app.py CONFIG_FILE"""

import logging
import sys
import threading
import time
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psycopg

log = logging.getLogger("shop")
settings = tomllib.loads(Path(sys.argv[1]).read_text())
flag_directory = Path(settings["flag_directory"])
"""A file in it switches on a bug, without any change that a monitor could see."""


class PaymentError(Exception):
    pass


def query_database(statement):
    with psycopg.connect(settings["database_url"], connect_timeout=3, options="-c lock_timeout=2000") as db:
        return db.execute(statement).fetchall()


def check_health():
    if (flag_directory / "bad-release").exists():
        return settings["currency"]
    return query_database("SELECT count(*) FROM orders")


def list_products():
    return query_database("SELECT name FROM products")


def create_order():
    if (flag_directory / "payments-down").exists():
        raise PaymentError("the payment gateway rejected the merchant account")
    [[order_id]] = query_database("INSERT INTO orders DEFAULT VALUES RETURNING id")
    (Path(settings["data_directory"]) / f"receipt-{order_id % 20}-{time.time_ns()}").write_text("paid")
    for old_receipt in sorted(Path(settings["data_directory"]).glob("receipt-*"))[20:]:
        old_receipt.unlink(missing_ok=True)
    return order_id


ROUTES = {"/health": check_health, "/products": list_products, "/checkout": create_order}


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        try:
            status, body = 200, str(ROUTES[self.path]())
        except Exception:
            log.exception("Unhandled exception on %s", self.path)
            status, body = (
                500,
                "<html><head><title>Error</title></head><body>Internal Server Error</body></html>",
            )
        log.info("GET %s %d", self.path, status)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def leak_memory():
    cache = []
    while True:
        time.sleep(1)
        if len(cache) < 60 and (flag_directory / "leak").exists():
            cache.append(b"x" * 3_000_000)


def main():
    logging.basicConfig(level="INFO", format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    threading.Thread(target=leak_memory, daemon=True).start()
    log.info("Listening on port %d", settings["port"])
    ThreadingHTTPServer(("127.0.0.1", settings["port"]), RequestHandler).serve_forever()


if __name__ == "__main__":
    main()
