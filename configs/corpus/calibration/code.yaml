- messages:
    - role: user
      content: |-
        I need a Python script that reads a CSV of expenses (date, category, amount) and prints totals per month. Bad rows shouldn't stop it.
    - role: assistant
      content: |-
        ```python
        import argparse
        import csv
        import sys
        from collections import defaultdict
        from datetime import date
        from decimal import Decimal, InvalidOperation
        from pathlib import Path


        def monthly_totals(path: Path) -> dict[str, Decimal]:
            """Sum amounts by month, reporting rows that cannot be parsed."""
            totals = defaultdict(Decimal)
            with path.open(newline="", encoding="utf-8-sig") as handle:
                reader = csv.DictReader(handle)
                for row in reader:
                    try:
                        day = date.fromisoformat(row["date"])
                        amount = Decimal(row["amount"])
                        if not amount.is_finite():
                            raise ValueError("amount must be finite")
                    except (TypeError, ValueError, InvalidOperation) as exc:
                        print(f"line {reader.line_num}: {exc!r}", file=sys.stderr)
                        continue
                    totals[f"{day:%Y-%m}"] += amount
            return dict(totals)


        if __name__ == "__main__":
            parser = argparse.ArgumentParser(description="Summarize expenses")
            parser.add_argument("file", type=Path)
            args = parser.parse_args()
            for month, total in sorted(monthly_totals(args.file).items()):
                print(f"{month}  {total:>12,.2f}")
        ```

        `Decimal` keeps cents exact, and `utf-8-sig` strips the byte order mark that spreadsheets sometimes add.
- messages:
    - role: system
      content: |-
        You are an embedded systems engineer. Write portable C11 and state your assumptions.
    - role: user
      content: |-
        Show me a byte ring buffer for a UART, with no heap allocation.
    - role: assistant
      content: |-
        ```c
        #include <stdatomic.h>
        #include <stdbool.h>
        #include <stdint.h>

        #define RING_SIZE 256u
        #define RING_MASK (RING_SIZE - 1u)

        _Static_assert((RING_SIZE & RING_MASK) == 0, "size must be a power of two");

        typedef struct {
            uint8_t data[RING_SIZE];
            atomic_uint head; /* advanced by the interrupt handler */
            atomic_uint tail; /* advanced by the main loop */
        } ring_t;

        bool ring_put(ring_t *r, uint8_t byte)
        {
            unsigned head = atomic_load(&r->head);
            if (head - atomic_load(&r->tail) == RING_SIZE)
                return false;
            r->data[head & RING_MASK] = byte;
            atomic_store(&r->head, head + 1u);
            return true;
        }

        bool ring_get(ring_t *r, uint8_t *out)
        {
            unsigned tail = atomic_load(&r->tail);
            if (tail == atomic_load(&r->head))
                return false;
            *out = r->data[tail & RING_MASK];
            atomic_store(&r->tail, tail + 1u);
            return true;
        }
        ```

        This assumes one producer, one consumer and lock-free atomic integers. Declare the buffer `static` so that it starts zeroed. Unsigned subtraction stays correct when the counters wrap, which lets you use all 256 slots.
- messages:
    - role: user
      content: |-
        What's the idiomatic way in Rust to parse "#ff8800" into a colour struct with proper errors?
    - role: assistant
      content: |-
        Implement `FromStr`, and callers get `.parse()` for free.

        ```rust
        use std::str::FromStr;

        #[derive(Debug, Clone, Copy, PartialEq)]
        pub struct Rgb(pub u8, pub u8, pub u8);

        #[derive(Debug, PartialEq)]
        pub enum ColorError {
            MissingHash,
            BadLength(usize),
            BadDigit(char),
        }

        impl FromStr for Rgb {
            type Err = ColorError;

            fn from_str(s: &str) -> Result<Self, Self::Err> {
                let hex = s.strip_prefix('#').ok_or(ColorError::MissingHash)?;
                let digits = hex
                    .chars()
                    .map(|c| c.to_digit(16).map(|d| d as u8).ok_or(ColorError::BadDigit(c)))
                    .collect::<Result<Vec<_>, _>>()?;

                match digits[..] {
                    [r, g, b] => Ok(Rgb(r * 17, g * 17, b * 17)),
                    [a, b, c, d, e, f] => Ok(Rgb((a << 4) | b, (c << 4) | d, (e << 4) | f)),
                    _ => Err(ColorError::BadLength(digits.len())),
                }
            }
        }

        #[test]
        fn accepts_long_and_short_forms() {
            assert_eq!("#ff8800".parse::<Rgb>(), Ok(Rgb(255, 136, 0)));
            assert_eq!("#f80".parse::<Rgb>(), Ok(Rgb(255, 136, 0)));
        }
        ```

        Iterating over characters avoids a panic from slicing through a multibyte sequence. In a library, also implement `Display` and `std::error::Error` for the error type.
- messages:
    - role: user
      content: |-
        My React search box sometimes shows results for an earlier query. How do I fix that? We use TypeScript.
    - role: assistant
      content: |-
        Responses can arrive out of order. Cancel the previous request whenever the query changes:

        ```typescript
        import { useEffect, useState } from "react";

        interface Product {
          id: string;
          title: string;
        }

        export function useSearch(query: string, delayMs = 250) {
          const [items, setItems] = useState<Product[]>([]);
          const [error, setError] = useState<string | null>(null);

          useEffect(() => {
            const controller = new AbortController();
            const { signal } = controller;
            const timer = setTimeout(async () => {
              try {
                const res = await fetch(`/api/search?q=${encodeURIComponent(query)}`, { signal });
                if (!res.ok) throw new Error(`HTTP ${res.status}`);
                const body = (await res.json()) as Product[];
                if (signal.aborted) return;
                setItems(body);
                setError(null);
              } catch (err) {
                if (!signal.aborted) setError(String(err));
              }
            }, delayMs);

            return () => {
              clearTimeout(timer);
              controller.abort();
            };
          }, [query, delayMs]);

          return { items, error };
        }
        ```

        The cleanup also runs on unmount, and the timer stops you sending a request for every keystroke.
- messages:
    - role: user
      content: |-
        PostgreSQL: given customers(id, name, region) and orders(id, customer_id, status, total, placed_at), find the top three spenders per region over the last 90 days.
    - role: assistant
      content: |-
        Aggregate first, then rank within each region.

        ```sql
        WITH spending AS (
            SELECT c.id, c.name, c.region,
                   COUNT(*) AS order_count,
                   SUM(o.total) AS revenue
            FROM customers AS c
            JOIN orders AS o ON o.customer_id = c.id
            WHERE o.status = 'paid'
              AND o.placed_at >= CURRENT_DATE - INTERVAL '90 days'
            GROUP BY c.id, c.name, c.region
        ), ranked AS (
            SELECT *, RANK() OVER (PARTITION BY region ORDER BY revenue DESC) AS place
            FROM spending
        )
        SELECT region, place, name, order_count, revenue
        FROM ranked
        WHERE place <= 3
        ORDER BY region, place;
        ```

        Ties share a place, so a region may return more than three rows.
    - role: user
      content: |-
        It takes 12 seconds on 40 million orders. Would an index help?
    - role: assistant
      content: |-
        Probably, if recent orders are a small fraction of the table:

        ```sql
        CREATE INDEX CONCURRENTLY orders_paid_recent_idx
            ON orders (placed_at) INCLUDE (customer_id, total)
            WHERE status = 'paid';
        ```

        Run it outside a transaction, then check `EXPLAIN (ANALYZE, BUFFERS)` for an index-only scan. Many heap fetches suggest the table needs vacuuming.
- messages:
    - role: system
      content: |-
        You help system administrators. Keep explanations brief.
    - role: user
      content: |-
        Write a bash script to archive a directory with a timestamp. It must never leave a half-written backup behind under the final name.
    - role: assistant
      content: |-
        ```bash
        #!/usr/bin/env bash
        set -euo pipefail

        die() { printf 'error: %s\n' "$*" >&2; exit 1; }

        (( $# == 2 )) || die "usage: ${0##*/} SOURCE DEST"
        src=$(realpath -- "$1")
        dest=$2
        [[ -d $src ]] || die "$src is not a directory"

        mkdir -p -- "$dest"
        name="$(basename "$src")-$(date -u +%Y%m%dT%H%M%SZ).tar.gz"
        tmp=$(mktemp "$dest/.partial.XXXXXX")
        trap 'rm -f -- "$tmp"' EXIT

        tar --exclude='*.swp' -czf "$tmp" -C "$src" .
        gzip -t < "$tmp" || die "archive failed verification"
        mv -- "$tmp" "$dest/$name"

        (cd "$dest" && sha256sum -- "$name" > "$name.sha256")
        echo "saved $name ($(du -h "$dest/$name" | cut -f1))"
        ```

        The temporary file sits on the destination filesystem, making the rename atomic. Keep the destination outside the source tree. To run it nightly at 02:30:

        ```cron
        30 2 * * * /usr/local/bin/archive-dir /srv/wiki /var/backups/wiki
        ```
- messages:
    - role: user
      content: |-
        How can I hash lots of files concurrently in Go while limiting how many are open at once?
    - role: assistant
      content: |-
        Use a buffered channel as a semaphore. Each goroutine writes to its own slice element, so no mutex is needed.

        ```go
        package digest

        import (
        	"crypto/sha256"
        	"errors"
        	"fmt"
        	"io"
        	"os"
        	"sync"
        )

        func hashFile(path string) (string, error) {
        	f, err := os.Open(path)
        	if err != nil {
        		return "", err
        	}
        	defer f.Close()

        	h := sha256.New()
        	if _, err := io.Copy(h, f); err != nil {
        		return "", fmt.Errorf("hash %s: %w", path, err)
        	}
        	return fmt.Sprintf("%x", h.Sum(nil)), nil
        }

        // All returns one digest per path, in input order.
        func All(paths []string, limit int) ([]string, error) {
        	sums := make([]string, len(paths))
        	errs := make([]error, len(paths))
        	slots := make(chan struct{}, max(limit, 1))

        	var wg sync.WaitGroup
        	for i, path := range paths {
        		slots <- struct{}{}
        		wg.Add(1)
        		go func() {
        			defer wg.Done()
        			defer func() { <-slots }()
        			sums[i], errs[i] = hashFile(path)
        		}()
        	}
        	wg.Wait()
        	return sums, errors.Join(errs...)
        }
        ```

        This requires Go 1.22 or later, where every iteration gets fresh loop variables.
- messages:
    - role: user
      content: |-
        Make a small accessible signup form with dark mode and a show-password toggle. No frameworks.
    - role: assistant
      content: |-
        ```html
        <!DOCTYPE html>
        <html lang="en">
        <head>
          <meta charset="utf-8">
          <meta name="viewport" content="width=device-width, initial-scale=1">
          <title>Join the choir</title>
          <style>
            :root { color-scheme: light dark; --accent: #1f5fa8; }
            @media (prefers-color-scheme: dark) {
              :root { --accent: #8fc1ff; }
            }
            form {
              display: grid;
              gap: 0.75rem;
              max-width: 24rem;
              margin: 10vh auto;
              font: 1rem/1.5 system-ui, sans-serif;
            }
            :focus-visible { outline: 3px solid var(--accent); outline-offset: 2px; }
          </style>
        </head>
        <body>
          <form action="/signup" method="post">
            <label for="email">Email</label>
            <input id="email" name="email" type="email" placeholder="you@example.org" required>
            <label for="secret">Password (12 characters or more)</label>
            <input id="secret" name="password" type="password" minlength="12" required>
            <label><input id="reveal" type="checkbox"> Show password</label>
            <button type="submit">Create account</button>
          </form>
          <script>
            document.querySelector("#reveal").addEventListener("change", (event) => {
              const field = document.getElementById("secret");
              field.type = event.target.checked ? "text" : "password";
            });
          </script>
        </body>
        </html>
        ```

        Native labels and controls already work with keyboards and screen readers. Repeat the validation on the server.
- messages:
    - role: user
      content: |-
        Convert this to YAML, and tell me if anything needs care:

        {"service": "storefront", "version": "2.10", "countries": ["SE", "NO"], "retry": {"attempts": 4, "jitter": true}, "proxy": null}
    - role: assistant
      content: |-
        ```yaml
        service: storefront
        version: "2.10"
        countries:
          - "SE"
          - "NO"
        retry:
          attempts: 4
          jitter: true
        proxy: null
        ```

        Keep the quotes. Without them, `2.10` becomes the number 2.1, and a YAML 1.1 parser reads Norway's country code as `false`. A JSON Schema catches both mistakes after loading:

        ```json
        {
          "type": "object",
          "required": ["service", "version"],
          "properties": {
            "version": { "type": "string", "pattern": "^\\d+\\.\\d+$" },
            "countries": {
              "type": "array",
              "items": { "type": "string", "maxLength": 2 },
              "uniqueItems": true
            }
          }
        }
        ```
- messages:
    - role: user
      content: |-
        Our Node API hangs after a few lookups of missing invoices. Any idea?

        ```text
        2024-05-14T09:12:03.418Z INFO  GET /invoices/7731 status=404 duration=6ms
        2024-05-14T09:12:41.077Z INFO  GET /invoices/9054 status=404 duration=4ms
        2024-05-14T09:12:45.902Z WARN  pool total=10 idle=0 waiting=17
        2024-05-14T09:12:50.913Z ERROR timeout exceeded when trying to connect
            at async findInvoice (src/invoices.js:15:18)
        ```

        ```javascript
        async function findInvoice(id) {
          const client = await pool.connect();
          const { rows } = await client.query(FIND_SQL, [id]);
          if (rows.length === 0) return null;
          client.release();
          return toInvoice(rows[0]);
        }
        ```
    - role: assistant
      content: |-
        The early return skips `release()`, so every 404 leaks a connection until all ten are gone. A failed query would leak one too. For a single statement, let the pool manage the client:

        ```diff
        --- a/src/invoices.js
        +++ b/src/invoices.js
        @@ -14,7 +14,5 @@
         async function findInvoice(id) {
        -  const client = await pool.connect();
        -  const { rows } = await client.query(FIND_SQL, [id]);
        +  const { rows } = await pool.query(FIND_SQL, [id]);
           if (rows.length === 0) return null;
        -  client.release();
           return toInvoice(rows[0]);
         }
        ```

        Transactions still need a dedicated client; release those in a `finally` block. As a regression test, request a missing invoice more times than the pool has connections and assert that every call completes.
