- messages:
    - role: user
      content: |-
        I need a Python LRU cache for thumbnails, limited by total bytes rather than by the number of entries.
    - role: assistant
      content: |-
        An `OrderedDict` can track recency while a counter tracks the space in use.

        ```python
        from collections import OrderedDict


        class ThumbnailCache:
            def __init__(self, max_bytes: int) -> None:
                if max_bytes <= 0:
                    raise ValueError(f"max_bytes must be positive, got {max_bytes}")
                self.max_bytes = max_bytes
                self.used = 0
                self._images: OrderedDict[str, bytes] = OrderedDict()

            def get(self, name: str) -> bytes | None:
                image = self._images.get(name)
                if image is not None:
                    self._images.move_to_end(name)
                return image

            def put(self, name: str, image: bytes) -> bool:
                """Store an image, returning False if it could never fit."""
                self.used -= len(self._images.pop(name, b""))
                if len(image) > self.max_bytes:
                    return False
                while self.used + len(image) > self.max_bytes:
                    _, oldest = self._images.popitem(last=False)
                    self.used -= len(oldest)
                self._images[name] = image
                self.used += len(image)
                return True
        ```

        The previous version is dropped first, so an oversized replacement cannot leave a stale picture behind. Both methods run in amortized constant time. If threads share the cache, lock around `get` as well as `put`, because reading changes the order.
- messages:
    - role: user
      content: |-
        In Java, how do I find the route with the fewest stops through a tram network? I have a map from each stop to its neighbours.
    - role: assistant
      content: |-
        Use breadth-first search and remember where you came from when you first reach each stop.

        ```java
        import java.util.*;

        public final class TramRoutes {
            public static Optional<List<String>> shortest(
                    Map<String, List<String>> network, String origin, String goal) {
                Map<String, String> reachedFrom = new HashMap<>();
                Deque<String> frontier = new ArrayDeque<>();
                reachedFrom.put(origin, null);
                frontier.addLast(origin);

                while (!frontier.isEmpty()) {
                    String stop = frontier.removeFirst();
                    if (stop.equals(goal)) {
                        LinkedList<String> route = new LinkedList<>();
                        for (String s = goal; s != null; s = reachedFrom.get(s)) {
                            route.addFirst(s);
                        }
                        return Optional.of(route);
                    }
                    for (String next : network.getOrDefault(stop, List.of())) {
                        if (!reachedFrom.containsKey(next)) {
                            reachedFrom.put(next, stop);
                            frontier.addLast(next);
                        }
                    }
                }
                return Optional.empty();
            }
        }
        ```

        Stops leave the queue in order of distance, so the first route found is a shortest one. The map doubles as the visited set, which keeps circular lines from causing an endless loop. The cost is O(V + E). To minimise travel time instead, switch to Dijkstra's algorithm with a priority queue.
- messages:
    - role: system
      content: |-
        You review C++20 code. Name the defect first, then show a corrected version.
    - role: user
      content: |-
        This sometimes crashes when a particle splits. Why?

        ```cpp
        for (auto& p : particles) {
            if (p.mass > limit) {
                p.mass /= 2;
                particles.push_back(p);
                p.velocity = -p.velocity;
            }
        }
        ```
    - role: assistant
      content: |-
        Assuming `particles` is a vector, `push_back` may reallocate its storage. That leaves both `p` and the loop's hidden iterators pointing into freed memory. Collect the new elements separately and append them afterwards:

        ```cpp
        #include <cstddef>
        #include <vector>

        struct Particle {
            double mass;
            double velocity;
        };

        std::size_t split_heavy(std::vector<Particle>& particles, double limit) {
            std::vector<Particle> fragments;
            for (Particle& p : particles) {
                if (p.mass <= limit) continue;
                p.mass *= 0.5;
                fragments.push_back(p);
                p.velocity = -p.velocity;
            }
            particles.insert(particles.end(), fragments.begin(), fragments.end());
            return fragments.size();
        }
        ```

        Calling `reserve` beforehand would only hide the problem, since appending invalidates the end iterator even without reallocation. Build your tests with `-fsanitize=address` and the original should produce a heap-use-after-free report as soon as the vector grows.
- messages:
    - role: user
      content: |-
        Write a TypeScript helper that maps an async function over an array with limited concurrency. One failure shouldn't stop the rest.
    - role: assistant
      content: |-
        Start a fixed number of workers and let them claim indices from a shared cursor.

        ```typescript
        type Outcome<R> = { ok: true; value: R } | { ok: false; error: unknown };

        export async function mapLimited<T, R>(
          items: readonly T[],
          limit: number,
          task: (item: T) => Promise<R>,
        ): Promise<Outcome<R>[]> {
          if (!Number.isInteger(limit) || limit < 1) {
            throw new RangeError("limit must be a positive integer");
          }
          const outcomes = new Array<Outcome<R>>(items.length);
          let cursor = 0;

          const drain = async (): Promise<void> => {
            while (cursor < items.length) {
              const slot = cursor++;
              try {
                outcomes[slot] = { ok: true, value: await task(items[slot]) };
              } catch (error) {
                outcomes[slot] = { ok: false, error };
              }
            }
          };

          const workers = Math.min(limit, items.length);
          await Promise.all(Array.from({ length: workers }, drain));
          return outcomes;
        }
        ```

        No two workers can take the same slot, as there is no `await` between checking the cursor and advancing it. Results keep their input order, and the union type forces callers to test `ok` before touching `value`.
- messages:
    - role: user
      content: |-
        I have a PostgreSQL table `visits(member_id, entered_at)` for a climbing gym. How do I get each member's longest streak of consecutive days?
    - role: assistant
      content: |-
        Subtract each day's row number from its date. Within an unbroken run both rise by one, so the difference stays constant and can be grouped on.

        ```sql
        WITH days AS (
            SELECT DISTINCT member_id, entered_at::date AS visit_day
            FROM visits
        ),
        runs AS (
            SELECT member_id,
                   visit_day,
                   visit_day - (ROW_NUMBER() OVER (
                       PARTITION BY member_id ORDER BY visit_day
                   ))::int AS run_key
            FROM days
        )
        SELECT DISTINCT ON (member_id)
               member_id,
               MIN(visit_day) AS started_on,
               COUNT(*) AS streak_days
        FROM runs
        GROUP BY member_id, run_key
        ORDER BY member_id, streak_days DESC, started_on DESC;
        ```

        The first step collapses repeat visits on the same date, and ties go to the most recent streak. If the column is a `timestamptz`, convert it with `AT TIME ZONE` before casting, or late sessions may land on the wrong day.
- messages:
    - role: user
      content: |-
        How can I turn page numbers like [7, 1, 2, 3, 9, 10] into "1-3, 7, 9-10" in Python? Add a few tests, please.
    - role: assistant
      content: |-
        Sort the unique pages, then either extend the latest span or open a new one.

        ```python
        import pytest


        def format_pages(pages):
            spans = []
            for page in sorted(set(pages)):
                if spans and page == spans[-1][1] + 1:
                    spans[-1][1] = page
                else:
                    spans.append([page, page])
            return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in spans)


        @pytest.mark.parametrize(
            "pages, expected",
            [([], ""), ([4, 4], "4"), ([12, 8, 11, 13], "8, 11-13")],
        )
        def test_format_pages(pages, expected):
            assert format_pages(pages) == expected
        ```

        The cases cover empty input, duplicates and unsorted values. In a real project, move the test to its own module so that the application does not depend on pytest.
