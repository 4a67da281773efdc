"""Work done elsewhere: on pools, and on a Dask scheduler with two workers that are started on loopback."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import dask.dataframe
import numpy as np
import pandas as pd
import psutil
import pytest
from command_line import misspec, refusal
from distributed import Client, LocalCluster
from test_streaming import FORMULA, assert_same, divided, numbers, saved, visits

import misspec as ms
from misspec.core import executors as workers
from misspec.io.parts import joining as parts

LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",  # Dask listens there even without a dashboard
    "scheduler_kwargs": {"dashboard": False},
}


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


class CountingPool(ThreadPoolExecutor):
    n_tasks = 0

    def submit(self, *task):
        self.n_tasks += 1
        return super().submit(*task)


@pytest.fixture
def threads():
    with CountingPool(3) as pool:
        yield pool


@pytest.fixture(params=["client", "processes", "threads"])
def executor(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "FEWEST_TASK_ROWS", 1)
    return saved(divided(visits(), [150, 150]), tmp_path / "data")


def tasks_run(client):
    return np.array(sorted(client.run(lambda dask_worker: dask_worker.state.executed_count).values()))


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (met := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return met


def results(data, executor=None, **options):
    fit, other = (
        ms.fit(formula, data, "poisson", executor=executor, **options) for formula in (FORMULA, "y ~ x")
    )
    tests = ms.check(fit), ms.gimt(fit, "log_gaic", n_simulations=0), ms.compare(fit, other)
    return [*numbers(fit), *(test.statistic for test in tests), *ms.bootstrap(fit, 20).se]


def study(executor=None, before=None):
    def null(rng):
        if before:
            before()
        return ms.fit("y ~ x", {"x": rng.normal(size=50), "y": rng.poisson(2, 50)}, "poisson")

    return ms.study(null, tests=lambda fit: fit.pvalues["x"], n_runs=12, executor=executor).null


def test_files_on_any_executor(executor, files):
    assert_same(results(files, executor, cluster="site"), results(files, cluster="site"))


def test_rows_in_memory_on_any_executor(executor):
    data = visits(40_000)  # more than one block
    assert_same(*(numbers(ms.fit("y ~ z", data, "poisson", executor=each)) for each in (executor, None)))
    fit = ms.fit(FORMULA, visits(), "poisson")
    assert_same(ms.bootstrap(fit, 200, executor=executor).draws, ms.bootstrap(fit, 200).draws)
    assert_same(ms.check(fit, executor=executor).components.pvalue, ms.check(fit).components.pvalue)


def test_a_study_on_any_executor(executor):
    assert_same(study(executor), study())


def test_the_cluster_is_two_processes_on_loopback_and_both_work(client):
    pids = set(client.run(os.getpid).values())
    assert len(pids - {os.getpid()}) == 2
    sockets = [each for pid in (os.getpid(), *pids) for each in psutil.Process(pid).net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    before = tasks_run(client)
    study(client, before=lambda: time.sleep(0.02))
    assert (tasks_run(client) > before).all()


def test_each_procedure_uses_the_executor(threads, files):
    in_memory, streamed = (ms.fit("y ~ z", data, "poisson") for data in (visits(), files))
    remembers = ms.fit("y ~ z", visits(), "poisson", executor=threads)
    for work in (
        lambda: ms.fit("y ~ z", visits(40_000), "poisson", executor=threads),
        lambda: ms.fit("y ~ z", files, "poisson", executor=threads),
        lambda: ms.bootstrap(in_memory, 20, executor=threads),
        lambda: ms.bootstrap(streamed, 20, executor=threads),
        lambda: ms.bootstrap(remembers, 20),
        lambda: ms.check(in_memory, executor=threads),
        lambda: ms.gimt(streamed, n_simulations=0, executor=threads),
        lambda: study(threads),
    ):
        before = threads.n_tasks
        work()
        assert threads.n_tasks > before


def test_a_dask_table_stays_on_the_workers(client):
    rng, n = np.random.default_rng(0), 1_200_000
    table = dask.dataframe.from_map(
        lambda seed: pd.DataFrame(np.random.default_rng(seed).random((n // 3, 2)), columns=["x", "y"]),
        rng.integers(99, size=3).tolist(),
    )
    received = []
    gather = client._gather_remote

    async def counted(*arguments, **options):
        response = await gather(*arguments, **options)
        received.extend(map(sys.getsizeof, response.get("data", {}).values()))
        return response

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "_gather_remote", counted)
        fit = ms.fit("y ~ x", table, "gaussian", executor=client)
        after_fit = sum(received)
        ms.gimt(fit, "log_gaic", n_simulations=0)
    assert 0 < after_fit < 0.15 * 16 * n  # sums, and once a sample of bounded size for start values
    assert 0 < sum(received) - after_fit < 50_000
    assert_same(numbers(fit), numbers(ms.fit("y ~ x", table.compute(scheduler="sync"), "gaussian")))


def test_every_procedure_on_a_dask_table(client, files):
    table = dask.dataframe.from_pandas(visits(), npartitions=2)
    assert_same(results(table, client), results(files))


def test_random_effects_on_a_dask_table_whose_groups_span_partitions(client, monkeypatch):
    monkeypatch.setattr("misspec.core.sample.MOST_HELD_ROWS", 10)
    data, formula = visits().sort_values("site", ignore_index=True), "y ~ x + (1 | site)"
    fit = ms.fit(formula, dask.dataframe.from_pandas(data, npartitions=3), "poisson", executor=client)
    assert fit.sample.is_streamed
    np.testing.assert_allclose(fit.se, ms.fit(formula, data, "poisson").se, rtol=1e-6)


def test_a_users_likelihood_runs_in_float64_on_the_workers(client):
    import jax
    import jax.numpy as jnp

    with jax.enable_x64(True):  # as the command loads a user's file
        origin = jnp.array(1e8 + 0.5)

    def normal(p, row):
        return -jnp.log(p["sd"]) - 0.5 * ((row["far"] - origin - p["mean"]) / p["sd"]) ** 2

    data = visits().assign(far=visits().z + 1e8)  # in float32, these are all one number
    model = ms.Likelihood(normal, {"mean": 1.0, "sd": ms.positive(1.0)})
    before = tasks_run(client).sum()
    fit = ms.fit(model, dask.dataframe.from_pandas(data, npartitions=2), cov="sandwich", executor=client)
    assert tasks_run(client).sum() > before
    assert_same(fit.params, [(data.far - 1e8).mean() - 0.5, (data.far - 1e8).std(ddof=0)])
    assert_same(fit.se["mean"], fit.params["sd"] / np.sqrt(len(data)))
    flags = client.run(lambda: "jax" in sys.modules and sys.modules["jax"].config.jax_enable_x64)
    assert not any(flags.values())


def test_an_error_on_a_worker_names_the_file(client, files):
    (files / "part-2.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(ms.DataError, match=r"part-2\.parquet"):
        ms.fit(FORMULA, files, "poisson", executor=client)


def test_a_fit_outlives_its_executor(client, files):
    table = dask.dataframe.from_pandas(visits(), npartitions=2)
    with Client(client.scheduler.address, set_as_default=False) as brief:
        of_files, of_table = (ms.fit("y ~ z", data, "poisson", executor=brief) for data in (files, table))
    assert_same(of_files.with_cov("hc3").se, ms.fit("y ~ z", visits(), "poisson", cov="hc3").se)
    assert "Intercept" in str(of_table)
    with pytest.raises(ms.DataError, match="has been closed"):
        of_table.with_cov("hc3")
    with pytest.raises(ms.SpecificationError, match="shut down"):
        ms.fit("y ~ z", files, "poisson", executor=brief)


def test_what_cannot_be_run_or_sent_is_refused(processes, monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", module := types.ModuleType("only_here"))
    exec("def helper(): pass", vars(module))
    with pytest.raises(ms.SpecificationError, match=r"worker cannot import .*only_here"):
        study(processes, before=module.helper)
    with pytest.raises(ms.SpecificationError, match="must be a Dask Client"):
        ms.fit("y ~ z", visits(), "poisson", executor=2)
    with pytest.raises(ms.SpecificationError, match="cannot be sent"):
        study(processes, before=threading.Lock().locked)


def test_a_pool_that_loses_a_process_gives_no_result():
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        pytest.raises(ms.MisspecError, match="workers stopped"),
    ):
        list(workers.run_tasks(os._exit, [1], pool))


def test_a_client_that_closes_in_mid_run_gives_no_result(client):
    with Client(client.scheduler.address, set_as_default=False) as brief:
        outcomes = workers.run_tasks(abs, range(30), brief)
        assert next(outcomes) == 0
    with pytest.raises(ms.MisspecError, match="workers stopped"):
        list(outcomes)


# The command


def test_the_command_takes_a_scheduler_and_jobs(client, files):
    def errors(*options):
        printed = misspec(
            "fit", files, FORMULA, "--family=poisson", "--bootstrap=20", "--json", *options
        ).json
        return [*printed["se"].values(), *printed["bootstrap"]["se"].values()]

    expected, before = errors("--jobs=1"), tasks_run(client).sum()
    assert_same(errors("--jobs=3"), expected)
    assert tasks_run(client).sum() == before
    assert_same(errors("--scheduler", client.scheduler.address), expected)
    assert tasks_run(client).sum() > before


def test_a_scheduler_that_is_absent_or_has_no_workers(files, monkeypatch):
    monkeypatch.setattr(workers, "CONNECT_SECONDS", 0.5)
    command = "fit", files, FORMULA, "--family=poisson", "--scheduler"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "No Dask scheduler" in refusal(*command, f"127.0.0.1:{deaf.getsockname()[1]}", status=2)
    monkeypatch.setattr(workers, "CONNECT_SECONDS", 2)
    with LocalCluster(n_workers=0, **LOOPBACK) as idle:
        assert "no workers" in refusal(*command, idle.scheduler_address, status=2)


def test_the_default_needs_no_dask_and_opens_no_port(files):
    script = (
        "import sys; sys.modules['dask'] = sys.modules['distributed'] = None; events = set();"
        "sys.addaudithook(lambda event, _: events.add(event)); import misspec as ms;"
        "ms.bootstrap(ms.fit('y ~ z', sys.argv[1], 'poisson'), 20);"
        "print(events & {'socket.bind', 'socket.connect', 'os.fork'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script, files], text=True) == "set()\n"


# Failures


@contextlib.contextmanager
def started(*arguments):
    """A Python process in a group of its own, as a shell starts one."""
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # an ignored signal is inherited
    with subprocess.Popen(command, process_group=0, **pipes) as process:
        signal.signal(signal.SIGINT, handler)
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, workers are not forked")
def test_forked_workers_refuse_work_that_needs_jax_and_do_the_rest():
    script = """
import concurrent.futures, multiprocessing, jax.numpy as jnp, numpy as np, misspec as ms
data = {"y": np.random.default_rng(0).normal(size=200)}
centre = jnp.zeros(1)
model = ms.Likelihood(lambda p, row: -((row["y"] - p["a"]) ** 2), {"a": 1.0})
with_array = ms.Likelihood(lambda p, row: -((row["y"] - centre[0] - p["a"]) ** 2), {"a": 1.0})
fits = ms.fit(model, data), ms.fit(with_array, data), ms.fit("y ~ 1", data, "gaussian")
works = [lambda pool, fit=fit: ms.bootstrap(fit, 40, executor=pool) for fit in fits]
works.append(lambda pool: ms.study(lambda rng: ms.fit(model, data), tests=lambda fit: 0.5, executor=pool))
with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
    for work in works:
        try:
            work(pool)
            print("done")
        except ms.MisspecError as error:
            print("spawn" if 'get_context("spawn")' in str(error) else error)
"""
    with started("-c", script) as process:
        assert process.communicate(timeout=90)[0].split() == ["spawn", "spawn", "done", "spawn"]


def test_ctrl_c_stops_the_command_and_frees_the_workers(client, files):
    before = tasks_run(client).sum()
    options = "--family=poisson", "--bootstrap=200000", "--scheduler", client.scheduler.address
    with started("-m", "misspec", "fit", files, FORMULA, *options) as command:
        wait_for(lambda: tasks_run(client).sum() > before + 5)
        assert not psutil.Process(command.pid).children()
        os.killpg(command.pid, signal.SIGINT)
        assert command.communicate(timeout=30) == ("", "misspec: Interrupted.\n")
        assert command.returncode == 130
    wait_for(lambda: not any(client.processing().values()))


def test_ctrl_c_in_a_study_leaves_no_process(tmp_path):
    (tmp_path / "long.py").write_text(
        f"""
import pathlib, time, distributed, misspec as ms

def null(rng):
    pathlib.Path({str(tmp_path / "begun")!r}).touch()
    time.sleep(1)

if __name__ == "__main__":
    with distributed.Client(n_workers=1, threads_per_worker=1, **{LOOPBACK}) as client:
        ms.study(null, tests=lambda fit: 0.5, n_runs=100_000, executor=client)
"""
    )
    with started(tmp_path / "long.py") as script:
        wait_for((tmp_path / "begun").exists)
        family = psutil.Process(script.pid).children(recursive=True)
        assert family
        os.killpg(script.pid, signal.SIGINT)
        assert "KeyboardInterrupt" in script.communicate(timeout=30)[1]
        wait_for(lambda: not any(map(is_alive, family)), 10)


def test_killing_a_worker_in_mid_run_changes_nothing(client, monkeypatch):
    """The worker holds partitions, and is killed during the Newton steps. This comes last, as it restarts."""
    table = dask.dataframe.from_pandas(visits(), npartitions=4)
    pids, submit, submitted, killed = client.run(os.getpid), client.submit, [], []

    def holders():
        return [worker for key, workers in client.who_has().items() if "convert" in key for worker in workers]

    def submit_and_kill(*task, **options):
        submitted.append(future := submit(*task, **options))
        if len(submitted) == 20:
            killed.append(psutil.Process(pids[wait_for(holders)[0]]))
            killed[0].kill()
        return future

    monkeypatch.setattr(client, "submit", submit_and_kill)
    fit = ms.fit(FORMULA, table, "poisson", cluster="site", executor=client)
    assert len(submitted) > 30
    assert not is_alive(killed[0])
    assert_same(numbers(fit), numbers(ms.fit(FORMULA, visits(), "poisson", cluster="site")))
