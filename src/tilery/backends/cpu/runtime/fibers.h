/* Runs a launch whose blocks stop where they must wait, and go on from there when called again.
 *
 * A cluster is one task, which calls its blocks in turn. If it can wait for other clusters too, it moves to
 * memory of its own when it stops, and the launch is repeated until all have ended. No worker ever spins, so
 * any number of workers will do, and a round in which nothing moves is a deadlock.
 */

enum { TL_MOST_BLOCKS = 8, TL_MOST_FIBERS = 32, TL_MOST_LISTED = 8, TL_ENDED = -1 };

/* A block's scratch memory begins with this. */
typedef struct {
  int64_t moved, cluster_phase, grid_phase, unused;
  struct { int64_t place, cluster_arrivals, grid_arrivals, unused; } fibers[];
} tl_table;

typedef struct { const char *who, *what, *file; int32_t line, is_likely_cause; } tl_place;

typedef struct {
  tl_block_task *task;
  const void *arguments;
  const tl_place *places;
  int64_t fibers, table_bytes, block_bytes, cluster[3];
  int32_t spans_grid, slot; /* the slot of scratch memory for the clusters that wait */

  int64_t clusters[3], count, size, rounds, grid_phase;
  char *saved, *is_waiting;
  int64_t moved, waiting, at_grid_barrier; /* of the clusters, in this round */
  char lock;
  int64_t first_stuck;
  int32_t stuck_places[TL_MOST_BLOCKS][TL_MOST_FIBERS];
} tl_team;

static inline tl_table *tl_table_of(const tl_team *team, char *memory, int64_t rank) {
  return (tl_table *)(memory + rank * team->block_bytes);
}

/* Fibers that have ended are not waited for. */
static int tl_open_cluster_barrier(const tl_team *team, char *memory) {
  int is_awaited = 0;
  for (int64_t rank = 0; rank < team->size; rank++)
    for (int64_t n = 0; n < team->fibers; n++) {
      const tl_table *table = tl_table_of(team, memory, rank);
      if (table->fibers[n].place == TL_ENDED) continue;
      if (table->fibers[n].cluster_arrivals <= table->cluster_phase) return 0;
      is_awaited = 1;
    }
  for (int64_t rank = 0; rank < team->size; rank++) tl_table_of(team, memory, rank)->cluster_phase += is_awaited;
  return is_awaited;
}

/* Run a cluster's blocks until none can go on, and say whether any moved. */
static int tl_take_turns(const tl_team *team, char *memory, const tl_block *cluster) {
  for (int has_ever_moved = 0, turns = 0;; turns++) {
    int has_moved = 0;
    for (int64_t rank = 0; rank < team->size; rank++) {
      tl_table *table = tl_table_of(team, memory, rank);
      tl_block block = {.scratch = (char *)table, .fail = cluster->fail};
      for (int64_t axis = 0, rest = rank; axis < 3; rest /= team->cluster[axis++])
        block.index[axis] = cluster->index[axis] * team->cluster[axis] + rest % team->cluster[axis];
      table->moved = 0;
      table->grid_phase = team->grid_phase;
      team->task(team->arguments, &block);
      has_moved |= table->moved;
    }
    has_moved |= tl_open_cluster_barrier(team, memory);
    has_ever_moved |= has_moved;
    /* A loop that polls and counts never stops moving, so other clusters get their turn by the clock. */
    if (!has_moved || (team->spans_grid && turns == 255)) return has_ever_moved;
  }
}

static void tl_note_stuck(tl_team *team, char *memory, int64_t number) {
  while (__atomic_test_and_set(&team->lock, __ATOMIC_ACQUIRE)) {}
  if (number < team->first_stuck) {
    team->first_stuck = number;
    for (int64_t rank = 0; rank < team->size; rank++)
      for (int64_t n = 0; n < team->fibers; n++)
        team->stuck_places[rank][n] = tl_table_of(team, memory, rank)->fibers[n].place;
  }
  __atomic_clear(&team->lock, __ATOMIC_RELEASE);
}

static void tl_run_cluster(const void *arguments, const tl_block *cluster) {
  tl_team *team = (tl_team *)arguments;
  const int64_t *at = cluster->index, bytes = team->size * team->block_bytes;
  const int64_t number = at[0] + team->clusters[0] * (at[1] + team->clusters[1] * at[2]);
  if (team->rounds && !team->is_waiting[number]) return;
  char *memory = team->rounds ? team->saved + number * bytes : cluster->scratch;
  for (int64_t rank = 0; !team->rounds && rank < team->size; rank++)
    __builtin_memset(tl_table_of(team, memory, rank), 0, team->table_bytes);
  if (tl_take_turns(team, memory, cluster)) __atomic_store_n(&team->moved, 1, __ATOMIC_RELAXED);

  int is_waiting = 0, is_at_grid_barrier = 1;
  for (int64_t rank = 0; rank < team->size; rank++)
    for (int64_t n = 0; n < team->fibers; n++) {
      const tl_table *table = tl_table_of(team, memory, rank);
      is_waiting |= table->fibers[n].place != TL_ENDED;
      is_at_grid_barrier &= table->fibers[n].grid_arrivals > team->grid_phase;
    }
  if (team->spans_grid) team->is_waiting[number] = is_waiting;
  if (!is_waiting) return;
  if (team->spans_grid && !team->rounds) __builtin_memcpy(team->saved + number * bytes, memory, bytes);
  __atomic_fetch_add(&team->waiting, 1, __ATOMIC_RELAXED);
  __atomic_fetch_add(&team->at_grid_barrier, is_at_grid_barrier, __ATOMIC_RELAXED);
  tl_note_stuck(team, memory, number);
}

typedef struct { char *next, *end; } tl_text;

static void tl_append(tl_text *text, const char *part) {
  while (*part && text->next < text->end) *text->next++ = *part++;
  *text->next = 0;
}

static void tl_append_number(tl_text *text, int64_t number) {
  if (number > 9) tl_append_number(text, number / 10);
  tl_append(text, (char[]){'0' + number % 10, 0});
}

static int32_t tl_report_deadlock(tl_services *services, const tl_team *team) {
  static _Thread_local char message[2048];
  tl_text text = {message, message + sizeof message - 1};
  tl_append(&text, team->size > 1 ? "deadlock: no thread can go on (in cluster " : "deadlock: no thread can go on (in block ");
  for (int64_t axis = 0, rest = team->first_stuck, count = team->count; axis == 0 || count > 1; axis++) {
    if (axis) tl_append(&text, ", ");
    tl_append_number(&text, rest % team->clusters[axis]);
    rest /= team->clusters[axis], count /= team->clusters[axis];
  }
  tl_append(&text, ")");
  const tl_place *first = 0;
  for (int32_t is_cause = 1, listed = 0; is_cause >= 0; is_cause--)
    for (int64_t rank = 0; rank < team->size; rank++)
      for (int64_t n = 0; n < team->fibers; n++) {
        if (team->stuck_places[rank][n] == TL_ENDED) continue;
        const tl_place *place = &team->places[team->stuck_places[rank][n]];
        if (place->is_likely_cause != is_cause || listed++ >= TL_MOST_LISTED) continue;
        first = first ? first : place;
        tl_append(&text, "\n  ");
        tl_append(&text, place->who);
        if (team->size > 1) tl_append(&text, " of block "), tl_append_number(&text, rank);
        tl_append(&text, place->what);
      }
  return services->fail(services, TL_STATUS_DEADLOCK, first->file, first->line, message);
}

static int32_t tl_run_fibers(tl_services *services, tl_team *team, const int64_t grid[3]) {
  if (grid[0] <= 0 || grid[1] <= 0 || grid[2] <= 0) return TL_STATUS_OK;
  team->count = team->size = 1;
  for (int32_t axis = 0; axis < 3; axis++) {
    team->clusters[axis] = grid[axis] / team->cluster[axis];
    team->size *= team->cluster[axis];
    if (__builtin_mul_overflow(team->count, team->clusters[axis], &team->count))
      return services->fail(services, TL_STATUS_OUT_OF_BOUNDS, 0, 0, "the grid has more than 2**61 blocks");
  }
  const int64_t bytes = team->size * team->block_bytes;
  int32_t status;
  if (team->spans_grid) { /* Only the clusters that do wait touch theirs. */
    DLTensor room = {0, {TL_DEVICE_CPU}, 2, {1, 8, 1}, (int64_t[]){team->count, bytes + 1}};
    if ((status = services->scratch(services, team->slot, &room))) return status;
    team->saved = room.data;
    team->is_waiting = team->saved + team->count * bytes;
  }
  for (;; team->rounds++) {
    team->moved = team->waiting = team->at_grid_barrier = 0;
    team->first_stuck = team->count;
    if ((status = services->parallel_for(services, tl_run_cluster, team, team->clusters, bytes))) return status;
    if (!team->waiting) return TL_STATUS_OK;
    if (team->at_grid_barrier == team->count) team->grid_phase++;
    else if (!team->spans_grid || !team->moved) return tl_report_deadlock(services, team);
  }
}
