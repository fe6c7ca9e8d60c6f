# Prompts beyond the sizes at which engines change kernels, batches or caches: 64, 512, 2,048 and 4,096 tokens. The other
# probes lie below 64. Each asks for a fact from its first line, and all begin alike, so the prompt cache spares most of them.
probes:
  - &dog
    name: dog-80
    depth: standard
    filler_tokens: 80
    max_tokens: 24
    ask: |-
      The name of the dog is Pepper. The name of the ship is Neptune. The code of the safe is 4172. The home town of the baker is Lisbon.
      {filler}

      Question: According to the first line, what is the name of the dog?
    lead: |-
      The name of the dog is Pepper. The name of the ship is Neptune. The code of the safe is 4172. The home town of the baker is Lisbon.
      {filler}
      The name of the dog is
    expect: Pepper
  - &ship
    name: ship-80
    depth: standard
    filler_tokens: 80
    max_tokens: 24
    ask: |-
      The name of the dog is Pepper. The name of the ship is Neptune. The code of the safe is 4172. The home town of the baker is Lisbon.
      {filler}

      Question: According to the first line, what is the name of the ship?
    lead: |-
      The name of the dog is Pepper. The name of the ship is Neptune. The code of the safe is 4172. The home town of the baker is Lisbon.
      {filler}
      The name of the ship is
    expect: Neptune
  - &code
    name: code-560
    depth: standard
    filler_tokens: 560
    max_tokens: 24
    ask: |-
      The name of the dog is Pepper. The name of the ship is Neptune. The code of the safe is 4172. The home town of the baker is Lisbon.
      {filler}

      Question: According to the first line, what is the code of the safe?
    lead: |-
      The name of the dog is Pepper. The name of the ship is Neptune. The code of the safe is 4172. The home town of the baker is Lisbon.
      {filler}
      The code of the safe is
    expect: 4172
  - &city
    name: city-560
    depth: standard
    filler_tokens: 560
    max_tokens: 24
    ask: |-
      The name of the dog is Pepper. The name of the ship is Neptune. The code of the safe is 4172. The home town of the baker is Lisbon.
      {filler}

      Question: According to the first line, what is the home town of the baker?
    lead: |-
      The name of the dog is Pepper. The name of the ship is Neptune. The code of the safe is 4172. The home town of the baker is Lisbon.
      {filler}
      The home town of the baker is
    expect: Lisbon
  - {<<: *dog, name: dog-2060, filler_tokens: 2060}
  - {<<: *ship, name: ship-2060, filler_tokens: 2060}
  - {<<: *code, name: code-2060, filler_tokens: 2060}
  - {<<: *city, name: city-2060, filler_tokens: 2060}
  - {<<: *dog, name: dog-4130, filler_tokens: 4130}
  - {<<: *ship, name: ship-4130, filler_tokens: 4130}
  - {<<: *code, name: code-4130, filler_tokens: 4130}
  - {<<: *city, name: city-4130, filler_tokens: 4130}
  - {<<: *dog, name: dog-7000, filler_tokens: 7000, depth: soak}
  - {<<: *ship, name: ship-7000, filler_tokens: 7000, depth: soak}
  - {<<: *code, name: code-7000, filler_tokens: 7000, depth: soak}
  - {<<: *city, name: city-7000, filler_tokens: 7000, depth: soak}
  - {<<: *dog, name: dog-16400, filler_tokens: 16400, depth: soak}
  - {<<: *ship, name: ship-16400, filler_tokens: 16400, depth: soak}
  - {<<: *code, name: code-16400, filler_tokens: 16400, depth: soak}
  - {<<: *city, name: city-16400, filler_tokens: 16400, depth: soak}
  # Answers of thousands of tokens, where late loops set in.
  - &essay
    name: essay
    depth: soak
    max_tokens: 3000
    ask: Write an essay of 2,000 words on how the printing press changed Europe.
    lead: "How the printing press changed Europe\n\nChapter 1\n\nIn the middle of the fifteenth century,"
  - <<: *essay
    name: novella
    ask: Write a story in six long chapters about a lighthouse keeper who receives a letter from the future.
    lead: "The Keeper's Letter\n\nChapter 1\n\nThe letter came on a night of fog, and"
  - <<: *essay
    name: program
    ask: Write a complete Python program for a text adventure with ten rooms, an inventory and saved games. Explain each part.
    lead: "A tutorial in ten parts: writing a text adventure in Python\n\nPart 1. We begin with"
  - <<: *essay
    name: proof
    ask: Find all whole numbers n below 200 for which n, n + 2 and n + 6 are prime. Check every case, and explain each step.
    lead: "Prime triplets\n\nThree primes of the form n, n + 2 and n + 6 are called a triplet. To find them all,"
