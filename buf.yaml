version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
    # These make `grpcurl describe` a manual.
    - COMMENT_SERVICE
    - COMMENT_RPC
    - COMMENT_FIELD
    - COMMENT_ONEOF
  except:
    # Services are plain nouns, and calls that are about a job return the Job.
    - SERVICE_SUFFIX
    - RPC_RESPONSE_STANDARD_NAME
    - RPC_REQUEST_RESPONSE_UNIQUE
  ignore_only:
    RPC_REQUEST_STANDARD_NAME:
      - proto/ebb/internal
    COMMENTS:
      - proto/ebb/internal
breaking:
  use:
    - FILE
  # Members and peers of different protocols do not work together.
  ignore:
    - proto/ebb/internal/v1
