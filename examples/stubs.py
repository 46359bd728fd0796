"""The generated gRPC stubs alone. Usage: python stubs.py [ADDRESS]"""

import sys

import grpc

from draftwire.v1.common_pb2 import SamplingParams
from draftwire.v1.generation_pb2 import Chat, ChatMessage, GenerateRequest
from draftwire.v1.generation_pb2_grpc import GenerationStub

request = GenerateRequest(
    chat=Chat(messages=[ChatMessage(role="user", content="Name a colour.")]),
    sampling=SamplingParams(seed=1),
    max_tokens=24,
)
with grpc.insecure_channel(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50050") as channel:
    for response in GenerationStub(channel).Generate(request):
        print(response.text, end="", flush=True)
print()
