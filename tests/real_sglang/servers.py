"""Real SGLang servers in its rig, and a client for them."""

import contextlib
import itertools
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

import psutil

from tests.real_vllm import checkpoints, servers
from tests.real_vllm.engines import ForkServer
from tests.real_vllm.rig import PATIENCE, Rig, Trace, as_flags
from tests.support.client import CUT_OFF, free_port, messages
from tests.support.fork_server import kill_group
from tests.support.rigs import RIGS

RIG = Rig("sglang")
V = checkpoints.SMALL_VOCAB
KV_SLOTS = 4096
_NOT_OF_SAMPLING = ("return_logprob", "logprob_start_len", "token_ids_logprob", "session_params")
_STARTED = ("The server is fired up", "Uvicorn running on")  # two threads log them, in any order
_numbers = itertools.count()


def eagle_head(vocab):
    """The weights of vLLM's head, under the name by which SGLang loads them."""
    from safetensors.numpy import load_file

    config = checkpoints.config("Llama", vocab, 1) | {"architectures": ["LlamaForCausalLMEagle"]}
    weights = Path(checkpoints.eagle(vocab), "model.safetensors")
    return checkpoints.save(f"sglang-eagle-{vocab}", config, lambda: load_file(weights))


def engine_options(drafter=None, overlap=True, vocab=V, **overrides):
    options = {
        "model_path": overrides.get("model_path") or checkpoints.target(vocab),
        "served_model_name": "tiny",
        "device": "cpu",
        "attention_backend": "torch_native",
        "dtype": "float32",
        "context_length": 256,
        "max_total_tokens": KV_SLOTS,
        "max_running_requests": 8,
    }
    if not overlap:
        options["disable_overlap_schedule"] = True
    if drafter:
        options |= {"speculative_algorithm": drafter, "speculative_num_draft_tokens": 3}
    if drafter == "NGRAM":
        options["speculative_ngram_max_bfs_breadth"] = 1
    elif drafter:
        model = eagle_head(vocab) if drafter == "EAGLE" else checkpoints.draft(vocab)
        options["speculative_draft_model_path"] = model
        options |= {"speculative_num_steps": 2, "speculative_eagle_topk": 1}
    return options | overrides


def environment(folder, ranks=1):
    home = RIGS / RIG.version
    return {
        "PATH": f"{home / 'bin'}:{os.environ['PATH']}",  # n-gram's C++ is built with its ninja
        "SGLANG_CACHE_DIR": str(home / "cache"),
        "SGLANG_JIT_CACHE_DIR": str(home / "cache/jit"),
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join([str(min(os.sched_getaffinity(0)))] * ranks),
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",
        # It stops the scheduler if, when idle, a KV slot or a request's row is unaccounted for.
        "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1",
    }


def request(fault=None, prompt=None, stream=True, **params):
    """A body for `/generate`, greedy unless it says otherwise. See the plugin for `fault`."""
    fields = {name: params.pop(name) for name in _NOT_OF_SAMPLING if name in params}
    return {
        "rid": f"r{next(_numbers)}" + (f"@{fault}" if fault else ""),
        "input_ids": prompt or [300, 301, 302, 303, 304],
        "sampling_params": {"temperature": 0, "max_new_tokens": 8, **params},
        "stream": stream,
        **fields,
    }


def bystander(**params):
    return request(prompt=[500, 501, 502, 500, 501], **{"max_new_tokens": 24, **params})


@dataclass
class Reply:
    status: int | None = None  # of the reply or of a stream's error; None if it was cut off
    token_ids: list[int] = field(default_factory=list)  # all that were ever sent
    finish: dict = field(default_factory=dict)
    message: str = ""
    cached_tokens: int = 0
    logprob_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def take(self, chunk):
        meta = chunk.get("meta_info", {})
        self.token_ids = max(self.token_ids, chunk.get("output_ids", []), key=len)
        if rows := meta.get("output_token_logprobs"):
            self.logprobs, self.logprob_ids = ([each[part] for each in rows] for part in (0, 1))
        self.cached_tokens = meta.get("cached_tokens", self.cached_tokens)
        self.finish = meta.get("finish_reason") or self.finish
        error = chunk.get("error") or (chunk if chunk.get("object") == "error" else self.finish)
        self.message = error.get("message", self.message)
        if self.status in (None, 200) and error:
            self.status = error.get("status_code") or error.get("code") or 200


class Server:
    """One HTTP server, guarded if it has a policy. `launch` starts it and gives its process id."""

    _open, post = servers.Server._open, servers.Server.post
    listening_addresses = servers.Server.listening_addresses

    def __init__(self, launch, folder, policy=None, variables=None, **options):
        self.folder = Path(tempfile.mkdtemp(prefix="server-", dir=folder))
        self.log, self.trace = self.folder / "server.log", Trace(RIG, self.folder / "trace")
        self.port = free_port()
        ranks = options.get("tp_size", 1) * options.get("pp_size", 1)
        variables = environment(self.folder, ranks) | (variables or {})
        if policy:
            variables |= {"TOKENSAN_POLICY": policy, "TOKENSAN_TRACE_DIR": str(self.trace.folder)}
        options = engine_options(**options) | {"host": "127.0.0.1", "port": self.port}
        self.log.touch()
        self.pid = launch(str(self.log), variables, [*as_flags(options), "--skip-server-warmup"])
        deadline = time.monotonic() + PATIENCE
        while not all(line in self.log.read_text() for line in _STARTED):
            if not self.is_alive() or time.monotonic() > deadline:
                self.close()
                raise RuntimeError(f"the server did not start:\n{self.log.read_text()[-6000:]}")
            time.sleep(0.1)

    @property
    def process(self):
        return psutil.Process(self.pid)

    def is_alive(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            has_ended = self.process.status() == psutil.STATUS_ZOMBIE
            return not has_ended and not self.has_crashed()
        return False

    def has_crashed(self):
        return "Scheduler hit an exception" in self.log.read_text()

    def generate(self, body, begun=None):
        reply = Reply()
        with contextlib.suppress(*CUT_OFF), self._open("/generate", body) as response:
            for message in messages(response):
                reply.take(message)
                begun and begun.set()
            if response.status != 200 or not body["stream"]:
                reply.status = response.status
        return reply

    def run(self, first, *others):
        """Sends the others once the first one's stream has begun, and gives all the replies."""
        begun = Event()
        with ThreadPoolExecutor(1 + len(others)) as pool:
            replies = [pool.submit(self.generate, first, begun)]
            self._wait_until(lambda: begun.is_set() or replies[0].done())
            replies += [pool.submit(self.generate, body) for body in others]
            self._wait_until(lambda: all(reply.done() for reply in replies))
            return [reply.result() for reply in replies]

    def _wait_until(self, is_done):
        while not is_done():
            # By then its traceback is whole, and SGLang would take five more seconds to end.
            if self.has_crashed() and "SIGQUIT received" in self.log.read_text():
                self.close()
            time.sleep(0.005)

    def tokens(self, *bodies):
        """Sends one after the other."""
        return [self.run(body)[0].token_ids for body in bodies]

    def is_idle_with_no_leak(self):
        """SGLang flushes its cache only when idle, and checks its pools before that."""
        with contextlib.suppress(OSError), self._open("/flush_cache?timeout=30") as response:
            return response.status == 200 and self.is_alive()
        return False

    def close(self):
        kill_group(self.pid)


@contextlib.contextmanager
def forking(folder):
    """Yields `start(policy, ...)`. What it starts lives until the end, or until it is closed."""
    parents = {}
    with contextlib.ExitStack() as cleanup:

        def start(policy=None, **options):
            if (wrapped := bool(policy)) not in parents:
                home, module = tempfile.mkdtemp(dir=folder), "tests.real_sglang.fork_server"
                parents[wrapped] = ForkServer(RIG, home, wrapped, module, **environment(home))
                cleanup.callback(parents[wrapped].close)
            server = Server(lambda *how: parents[wrapped].fork(*how)[0], folder, policy, **options)
            return cleanup.enter_context(contextlib.closing(server))

        yield start
