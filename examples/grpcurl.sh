#!/bin/sh
# grpcurl, which learns the protocol by reflection. Usage: grpcurl.sh [ADDRESS]
exec grpcurl -plaintext -d '{
  "chat": {"messages": [{"role": "user", "content": "Name a colour."}]},
  "sampling": {"seed": 1},
  "max_tokens": 24
}' "${1:-127.0.0.1:50050}" draftwire.v1.Generation/Generate
