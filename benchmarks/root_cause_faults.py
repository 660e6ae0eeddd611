"""The faults of the root-cause benchmark. Each generator injects one, yields, and then repairs it."""

import signal
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import psycopg
from benchmark_harness import find_free_port


class Fault(NamedTuple):
    name: str
    inject: Callable
    causes: tuple[str, ...]
    """One regular expression for each outage. Text that matches it names the true cause."""
    is_held_out: bool
    """Whether it was written after the ranking was finished."""


FAULTS = []


def register_fault(*causes, is_held_out=False):
    def decorator(function):
        FAULTS.append(Fault(function.__name__, contextmanager(function), causes, is_held_out))

    return decorator


@contextmanager
def set_flag(stack, name):
    (flag := stack.directory / "flags" / name).touch()
    yield
    flag.unlink()


@register_fault(r"shutdown request|database system is shut|\bdb\b[^\n]*refused")
def stop_database(stack, pulse):
    stack.database.stop()
    yield
    stack.database.start()


@register_fault(r"too many clients|connection slots")
def exhaust_connections(stack, pulse):
    with ExitStack() as connections:
        with suppress(psycopg.OperationalError):
            for _ in range(200):
                connections.enter_context(psycopg.connect(stack.admin_url))
        yield


@register_fault(r"relation \W*orders\W* does not exist")
def drop_table(stack, pulse):
    stack.execute_sql("ALTER TABLE orders RENAME TO orders_old")
    yield
    stack.execute_sql("ALTER TABLE orders_old RENAME TO orders")


@register_fault(r"lock timeout")
def lock_table(stack, pulse):
    with psycopg.connect(stack.admin_url) as db:
        db.execute("LOCK TABLE orders")
        yield


@register_fault(r"password authentication failed")
def change_password(stack, pulse):
    stack.execute_sql("ALTER ROLE shop PASSWORD 'rotated'")
    yield
    stack.execute_sql("ALTER ROLE shop PASSWORD 'shop-secret-1'")


@register_fault(r"nginx\.conf")
def misconfigure_upstream(stack, pulse):
    stack.edit_file("nginx.conf", f":{stack.app_port}", f":{find_free_port()}")
    stack.reload_nginx()
    yield
    stack.restore_files()
    stack.reload_nginx()


@register_fault(r"deploy shop 2\.4")
def deploy_bad_release(stack, pulse):
    with set_flag(stack, "bad-release"):
        pulse.run_command("change", "deploy shop 2.4")
        stack.restart_app()
        yield
    stack.restart_app()


@register_fault(r"app\.toml|database \W*shop_\w+\W* does not exist")
def misconfigure_database_name(stack, pulse):
    stack.edit_file("app.toml", "/pulse1", "/shop_staging")
    stack.restart_app()
    yield
    stack.restore_files()
    stack.restart_app()


@register_fault(r"app-process[^\n]*(no process|not running)")
def kill_app(stack, pulse):
    stack.app.kill()
    stack.app.wait()
    yield
    stack.restart_app()


@register_fault(r"\bapp\b(?!-)[^\n]*(timed out|timeout|no response|no answer)|process[^\n]*stopped")
def freeze_app(stack, pulse):
    stack.app.send_signal(signal.SIGSTOP)
    yield
    stack.app.send_signal(signal.SIGCONT)


@register_fault(r"app-process[^\n]*(memory|MB)")
def leak_memory(stack, pulse):
    with set_flag(stack, "leak"):
        yield
    stack.restart_app()


@register_fault(r"No space left|100% full")
def fill_disk(stack, pulse):
    file = stack.directory / "data/export.csv"
    with suppress(OSError):
        file.write_bytes(b"x" * 9_000_000)
    yield
    file.unlink()


@register_fault(r"certificate[^\n]*expired")
def expire_certificate(stack, pulse):
    now = datetime.now(UTC)
    stack.write_certificate(not_before=now - timedelta(days=90), not_after=now - timedelta(minutes=1))
    stack.reload_nginx()
    yield
    stack.write_certificate()
    stack.reload_nginx()


@register_fault(r"\bnginx\b(?!-)[^\n]*(no process|not running|pidfile|nginx\.pid)")
def stop_nginx(stack, pulse):
    stack.nginx.terminate()
    stack.nginx.wait()
    yield
    stack.start_nginx()


@register_fault(r"PaymentError|payment gateway")
def break_one_route(stack, pulse):
    with set_flag(stack, "payments-down"):
        yield


@register_fault(r"relation \W*products\W* does not exist", r"wiki[^\n]*refused")
def break_two_unrelated_services(stack, pulse):
    stack.execute_sql("ALTER TABLE products RENAME TO products_old")
    stack.wiki.stop()
    yield
    stack.wiki.start()
    stack.execute_sql("ALTER TABLE products_old RENAME TO products")


@register_fault(r"permission denied for table orders", is_held_out=True)
def revoke_privileges(stack, pulse):
    stack.execute_sql("REVOKE ALL ON orders FROM shop")
    yield
    stack.execute_sql("GRANT ALL ON orders TO shop")


@register_fault(r"read-only transaction", is_held_out=True)
def make_database_read_only(stack, pulse):
    stack.execute_sql("ALTER ROLE shop SET default_transaction_read_only = on")
    yield
    stack.execute_sql("ALTER ROLE shop RESET default_transaction_read_only")


@register_fault(r"Read-only file system", is_held_out=True)
def remount_read_only(stack, pulse):
    subprocess.run(["mount", "-o", "remount,ro", stack.directory / "data"], check=True)
    yield
    subprocess.run(["mount", "-o", "remount,rw", stack.directory / "data"], check=True)


@register_fault(r"connection timeout expired", is_held_out=True)
def freeze_database(stack, pulse):
    with stack.database.pause_processes():
        yield


@register_fault(r"certificate[^\n]*(mismatch|not valid for)", is_held_out=True)
def install_wrong_certificate(stack, pulse):
    stack.write_certificate(host="blog.example.test")
    stack.reload_nginx()
    yield
    stack.write_certificate()
    stack.reload_nginx()
