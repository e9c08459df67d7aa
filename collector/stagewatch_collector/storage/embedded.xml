<!-- The embedded engine shares a small machine with the collector; ClickHouse's defaults assume it has a large one to itself. -->
<clickhouse>
    <mark_cache_size>67108864</mark_cache_size>
    <index_mark_cache_size>16777216</index_mark_cache_size>
    <query_condition_cache_size>0</query_condition_cache_size>
    <background_pool_size>2</background_pool_size>
    <background_merges_mutations_concurrency_ratio>16</background_merges_mutations_concurrency_ratio>
    <background_schedule_pool_size>4</background_schedule_pool_size>
    <memory_worker_period_ms>500</memory_worker_period_ms>
    <merge_tree>
        <auto_statistics_types></auto_statistics_types>
        <string_serialization_version>single_stream</string_serialization_version>
    </merge_tree>
</clickhouse>
