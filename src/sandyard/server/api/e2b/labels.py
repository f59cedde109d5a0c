"""The labels that keep those settings of an E2B sandbox that our request has no field for. Its metadata omits them."""

PREFIX = "sandyard.e2b."

TEMPLATE = PREFIX + "template"
PUBLIC = PREFIX + "public"
HOST_MASK = PREFIX + "host-mask"
HTTPS_PORTS = PREFIX + "https-ports"
AUTO_RESUME = PREFIX + "auto-resume"
