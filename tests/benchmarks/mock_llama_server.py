"""Stands in for a `llama-server` built for AVX2. A word is a token, and its answer counts up from 0."""

import argparse
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in "--model", "--host", "--port", "--spec-type", "--run-time-repack":
    parser.add_argument(flag)
args, _ = parser.parse_known_args()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        words, count = len(body["prompt"].split()), body["max_tokens"]
        cached = words - 1 if body.get("cache_prompt", True) else 0
        usage = {"prompt_tokens": words, "completion_tokens": count, "prompt_tokens_details": {"cached_tokens": cached}}
        events = [{"choices": [{"text": f" {number}"}]} for number in range(count)]
        events.append({"choices": [{"text": "", "finish_reason": "length"}], "usage": usage})
        self.send_response(200 if self.path == "/v1/completions" else 404)
        self.end_headers()
        for event in events:
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


if not Path(args.model).is_file():
    raise SystemExit("failed to load model")
print("system_info: AVX2 = 1 | AVX512 = 0", flush=True)
ThreadingHTTPServer((args.host, int(args.port)), Handler).serve_forever()
