-- Facts about the stored data itself, such as its format version.
CREATE TABLE IF NOT EXISTS notes (
    name String,
    value String,
    written DateTime64(9, 'UTC') DEFAULT now64(9)
)
ENGINE = ReplacingMergeTree(written)
ORDER BY name
SHARD BY cityHash64(name);

-- Spans as they were sent: the truth that everything else is derived from. A span that is sent again
-- replaces its copy. Attributes, events and links are JSON.
CREATE TABLE IF NOT EXISTS spans (
    slot UInt32 CODEC(ZSTD(1)),       -- the start in Unix seconds, rounded down to a multiple of ten
    trace_key UInt64 CODEC(ZSTD(1)),  -- a hash of the trace id
    span_id UInt64 CODEC(NONE),
    trace_id String CODEC(ZSTD(1)),
    parent_id UInt64 CODEC(ZSTD(1)),
    name LowCardinality(String) CODEC(ZSTD(1)),
    start_ns Int64 CODEC(T64('bit'), ZSTD(1)),
    duration_ns Int64 CODEC(T64, ZSTD(1)),
    kind UInt8 CODEC(ZSTD(1)),
    status UInt8 CODEC(ZSTD(1)),
    status_message String CODEC(ZSTD(1)),
    trace_state String CODEC(ZSTD(1)),
    attributes String CODEC(ZSTD(3)),
    events String CODEC(ZSTD(1)),
    links String CODEC(ZSTD(1)),
    resource LowCardinality(String) CODEC(ZSTD(1)),
    scope LowCardinality(String) CODEC(ZSTD(1)),
    scope_version LowCardinality(String) CODEC(ZSTD(1)),
    arrived_ns Int64 DEFAULT toUnixTimestamp64Nano(now64(9)) CODEC(ZSTD(1)),  -- also names the batch
    collector Int64 CODEC(ZSTD(1)),  -- the process that stored it
    INDEX by_arrival arrived_ns TYPE minmax GRANULARITY 8,
    -- These two serve the `otel_traces` view, whose readers know nothing of slots and keys.
    INDEX by_start start_ns TYPE minmax GRANULARITY 8,
    INDEX by_trace_id trace_id TYPE bloom_filter(0.005) GRANULARITY 8
)
ENGINE = ReplacingMergeTree(arrived_ns)
PARTITION BY toDate(toDateTime(intDiv(arrived_ns, 1000000000), 'UTC'))
ORDER BY (slot, trace_key, name, span_id)
PRIMARY KEY (slot, trace_key)
-- With a lower base, a merged part is soon merged again with the next few small ones.
SETTINGS index_granularity = 2048, min_parts_to_merge_at_once = 12, merge_selector_base = 40
SHARD BY trace_key;

-- The stretches of arrival time whose spans may still lack summaries. A claim is the maximum of its rows.
CREATE TABLE IF NOT EXISTS claims (
    id Int64,
    collector SimpleAggregateFunction(max, Int64),  -- 0 for a rebuild's
    done_ns SimpleAggregateFunction(max, Int64),
    until_ns SimpleAggregateFunction(max, Int64),
    traces SimpleAggregateFunction(max, Int64)
)
ENGINE = AggregatingMergeTree
ORDER BY id
SETTINGS min_parts_to_merge_at_once = 12
SHARD BY id;

-- Where in `spans` each trace lies, and in which batches it came.
CREATE TABLE IF NOT EXISTS trace_slots (
    trace_key UInt64 CODEC(NONE),
    slot UInt32 CODEC(T64, LZ4),
    arrived_ns Int64 CODEC(ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toDate(toDateTime(intDiv(arrived_ns, 1000000000), 'UTC'))
ORDER BY (trace_key, slot, arrived_ns)
SETTINGS index_granularity = 256, min_compress_block_size = 4096, min_parts_to_merge_at_once = 6
SHARD BY trace_key;

-- One row for each request, derived from its spans. Read it with FINAL and `NOT retired`.
-- Arrays with one prefix run in parallel. Times are nanoseconds, and offsets count from start_ns.
CREATE TABLE IF NOT EXISTS summaries (
    minute UInt32 CODEC(ZSTD(1)),  -- the start in Unix seconds, rounded down to a minute
    trace_key UInt64 CODEC(NONE),
    version UInt64 CODEC(ZSTD(1)),  -- grows with the number of spans, then with the rules' version
    retired Bool CODEC(ZSTD(1)),    -- the request has turned out to start in another minute
    arrived Date CODEC(ZSTD(1)),
    trace_id String CODEC(ZSTD(1)),
    pipeline LowCardinality(String),
    start_ns Int64 CODEC(T64, LZ4),
    total_ns Int64 CODEC(T64, LZ4),
    ttft_ns Nullable(Int64) CODEC(T64, LZ4),
    outcome LowCardinality(String),
    span_count UInt32 CODEC(T64, LZ4),
    inter_token_ns Nullable(Int64) CODEC(T64, LZ4),
    budget_ns Nullable(Int64),
    total_row_keys Array(LowCardinality(String)),  -- JSON: [path, kind, phase]
    total_row_ns Array(Int64) CODEC(T64, LZ4),  -- read whole by a breakdown, so quick to unpack
    ttft_row_keys Array(LowCardinality(String)),
    ttft_row_ns Array(Int64) CODEC(T64, LZ4),
    stage_keys Array(LowCardinality(String)),   -- JSON: [path, kind]
    stage_names Array(LowCardinality(String)),  -- the last name of the path
    stage_calls Array(UInt32) CODEC(LZ4),
    stage_errors Array(UInt32) CODEC(LZ4),
    stage_start_offset_ns Array(Int64) CODEC(Delta, ZSTD(1)),
    stage_wall_ns Array(Int64) CODEC(Delta, ZSTD(1)),
    -- Three more times are stored by how they differ from the wall time, which for most stages is not at all.
    stage_idle_ns Array(Int64) CODEC(ZSTD(1)),
    stage_elsewhere_ns Array(Int64) CODEC(ZSTD(1)),
    stage_rest_ns Array(Int64) CODEC(ZSTD(1)),
    stage_end_offset_ns Array(Int64) ALIAS stage_start_offset_ns + stage_wall_ns + stage_idle_ns,
    stage_named_wall_ns Array(Int64) ALIAS stage_wall_ns + stage_elsewhere_ns,
    stage_longest_ns Array(Int64) ALIAS stage_wall_ns - stage_rest_ns,
    stage_budget_ns Array(Int64) CODEC(ZSTD(1)),  -- 0 for none
    stage_signals String CODEC(ZSTD(3)),  -- JSON: for each stage an object, or null for the same again
    call_keys Array(LowCardinality(String)),  -- JSON: the path, model, server and so on, and the phases' names
    call_servers Array(LowCardinality(String)),
    call_phase_ns Array(Array(Int64)) CODEC(T64, ZSTD(1)),
    call_start_offset_ns Array(Int64) CODEC(T64, ZSTD(1)),
    call_duration_ns Array(Int64) CODEC(T64, ZSTD(1)),
    call_ttft_ns Array(Nullable(Int64)) CODEC(T64, ZSTD(1)),
    call_first_chunk_ns Array(Nullable(Int64)) CODEC(T64, ZSTD(1)),
    call_inter_token_ns Array(Nullable(Int64)) CODEC(T64, ZSTD(1)),
    call_input_tokens Array(Nullable(Int64)) CODEC(T64, ZSTD(1)),
    call_output_tokens Array(Nullable(Int64)) CODEC(T64, ZSTD(1)),
    call_cached_tokens Array(Nullable(Int64)) CODEC(T64, ZSTD(1)),
    call_reasoning_tokens Array(Nullable(Int64)) CODEC(T64, ZSTD(1)),
    signals String CODEC(ZSTD(3)),        -- JSON
    dimensions Array(LowCardinality(String)) CODEC(ZSTD(1)),  -- the key, the character 0x1F, the value
    warnings Array(String) CODEC(ZSTD(1))
)
ENGINE = ReplacingMergeTree(version)
PARTITION BY toDate(arrived)
ORDER BY (minute, trace_key)
SETTINGS index_granularity = 2048, min_parts_to_merge_at_once = 6, merge_selector_base = 20
SHARD BY trace_key;
