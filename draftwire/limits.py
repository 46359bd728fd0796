"""Bounds on what one request or message may ask for. docs/api.md lists them for users."""

MAX_REQUEST_BYTES = 64 << 20  # a client's gRPC message or HTTP body
MAX_TEXT_BYTES = 4 << 20  # of that, all but its images
MAX_MESSAGE_BYTES = 64 << 20  # between the services, where a deep path's hidden states are the largest message
MAX_VERIFY_BYTES = 33 << 20  # a message to the target, where an image is the largest
CHUNK_BYTES = 1 << 20  # one piece of a tokenizer, or of a prompt's hidden states
MAX_BACKLOG_BYTES = 64 << 20  # hidden states that one stream holds for a slow reader

# What clients may hold of a port. docs/security.md explains these.
HEADER_SECONDS = 10.0  # for a handshake and a request's headers
BODY_SECONDS = 60.0
IDLE_SECONDS = 75  # between requests: longer than clients and proxies keep an idle connection
MAX_HTTP_CONNECTIONS = 4096  # and one more for each choice that may run or wait
MAX_METRICS_CONNECTIONS = 256
MAX_HELD_BODY_BYTES = 512 << 20  # of all the requests that are arriving, waiting or running

MAX_VOCABULARY = 1 << 22
MAX_SEQUENCE_TOKENS = 1 << 21
MAX_TAPS = 1024
MAX_TREE_NODES = 256
MAX_LEAD = 256  # tokens that a target commits beyond those that its orchestrator has seen
MAX_WAIT_MS = 1000  # that a target waits for a round
SUSPECT_PASSES = 4  # that a target gives a suspect before any other sequence starts
MAX_CHARACTERS_PER_TOKEN = 32  # of a prompt, for each token of the context; real text has about 4
MAX_READ_TOKENS = 1 << 18  # of a text that is only counted, or then truncated, unless the context is longer
MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_PROMPT_LOGPROBS = 1 << 19  # of one request, over all its choices, alternatives included
LOGPROBS_IN_A_MESSAGE = 512  # tokens of a prompt
MAX_SALT_BYTES = 32
MAX_LOGIT_BIASES = 4096
MAX_ALLOWED_TOKENS = 1 << 17
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 256
MAX_BAD_WORD_TOKENS = 16384  # of all the words, in all their spellings
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 1024
MAX_SCHEMA_BYTES = 256 << 10  # or those of a regex, a grammar or a list of choices
MAX_FRAME_BYTES = 2 << 20  # the grammar of all the calls that a request allows, schemas included
MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_REFERENCES = 512  # in one chain, each inside what the last refers to
MAX_GRAMMAR_SECONDS = 5.0  # of processor time, to build a schema's grammar or to find the tokens that it allows next
MAX_GRAMMAR_BYTES = 128 << 20

MAX_SOURCE_FILES = 1024  # beside an infill's own
MAX_MESSAGES = 16384
MAX_TOOLS = 1024
MAX_TOOL_NAME = 256  # characters
MAX_CHAT_VALUES = 200_000  # in all that a chat template is given
MAX_CHAT_DEPTH = 128
MAX_BRACKETS = 500_000  # in a request's JSON: a million empty lists take Python a second to make

MAX_IMAGES = 256  # in a chat
MAX_IMAGE_BYTES = 32 << 20
MAX_IMAGE_PIXELS = 80_000_000
MAX_REQUEST_PIXELS = 2_000_000_000  # of all a chat's images
FETCH_SECONDS = 30.0  # for all the images that a chat gives by their URLs
