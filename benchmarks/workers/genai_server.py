"""onnxruntime-genai's batching engine, behind as little HTTP as the chat benchmark needs.

Arguments: model folder, threads, the most rows, --port, port. On a CPU its batches are static.
"""

import json
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnxruntime_genai as og

GATHER_SECONDS = 0.02  # so that requests which are sent together start in one batch
folder, threads, rows, _, port = sys.argv[1:]
og.disable_telemetry_events()
config = og.Config(folder)
decoder = {"session_options": {"intra_op_num_threads": int(threads)}}
batching = {"static_batching": {"max_batch_size": int(rows)}}
config.overlay(json.dumps({"model": {"decoder": decoder}, "engine": batching}))
model = og.Model(config)
tokenizer, arrivals = og.Tokenizer(model), queue.SimpleQueue()


def run_engine() -> None:
    engine = og.Engine(model)
    buffer = engine.create_event_buffer(2 * int(rows))
    while True:
        batch, readers = [arrivals.get()], {}
        try:
            while len(batch) < int(rows):
                batch.append(arrivals.get(timeout=GATHER_SECONDS))
        except queue.Empty:
            pass
        for ids, count, tokens in batch:
            options = og.RequestOptions()
            options.set_max_session_tokens(max(len(other) + n for other, n, _ in batch) + 1)
            request = engine.create_request(options=options)
            turn = og.TurnOptions(request)
            turn.set_do_sample(False)
            turn.set_min_generated_tokens(count)
            turn.set_max_generated_tokens(count)
            request.begin_turn(np.array(ids, np.int32), turn)
            readers[request] = tokens
        while engine.has_pending_requests():
            for event in engine.run(buffer):
                if event.flags & og.EngineEventFlags.TOKEN:
                    readers[event.request].put(event.token)
        for request, tokens in readers.items():
            request.close()
            tokens.put(None)


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"{}")

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = tokenizer.apply_chat_template(json.dumps(body["messages"]))
        arrivals.put((tokenizer.encode(text), body["max_tokens"], tokens := queue.SimpleQueue()))
        self.send_response(200)
        self.end_headers()
        stream = tokenizer.create_stream()
        for count, token in enumerate(iter(tokens.get, None), 1):
            choices = [{"delta": {"content": stream.decode(token)}}]
            chunk = {"choices": choices, "usage": {"completion_tokens": count}}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


threading.Thread(target=run_engine, daemon=True).start()
ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
