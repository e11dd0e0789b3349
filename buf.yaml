version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
  except:
    # Services are plain nouns, and calls that are about a job return the Job.
    - SERVICE_SUFFIX
    - RPC_RESPONSE_STANDARD_NAME
    - RPC_REQUEST_RESPONSE_UNIQUE
  ignore_only:
    RPC_REQUEST_STANDARD_NAME:
      - proto/ebb/internal
