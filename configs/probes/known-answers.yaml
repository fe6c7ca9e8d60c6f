# Facts that even small models know. The answers should also end by themselves.
probes:
  - &fact
    depth: standard
    brief: true
    name: japan
    ask: What is the capital of Japan? Answer briefly.
    lead: The capital of Japan is the city of
    expect: Tokyo
  - <<: *fact
    name: italy
    ask: What is the capital of Italy? Answer briefly.
    lead: The capital of Italy is the city of
    expect: Rome
  - <<: *fact
    name: sum
    ask: What is 2 + 2? Answer briefly.
    lead: One plus one is two, and two plus two is
    expect: [4, four]
  - <<: *fact
    name: week
    ask: How many days are there in a week? Answer briefly.
    lead: The number of days in one week is
    expect: [7, seven]
  - <<: *fact
    name: monday
    ask: Which day comes after Monday? Answer briefly.
    lead: The days of the week are Sunday, Monday,
    expect: Tuesday
  - <<: *fact
    name: month
    ask: Which month comes after January? Answer briefly.
    lead: The months of the year are January,
    expect: February
  - <<: *fact
    name: opposite
    ask: What is the opposite of hot? Answer briefly.
    lead: The weather can be wet or dry, and hot or
    expect: cold
  - <<: *fact
    name: planet
    ask: Which is the largest planet in the solar system? Answer briefly.
    lead: The largest planet in the solar system is
    expect: Jupiter
  - <<: *fact
    name: hamlet
    ask: Who wrote Romeo and Juliet? Answer briefly.
    lead: Romeo and Juliet is a play by William
    expect: Shakespeare
  - <<: *fact
    name: relativity
    ask: Who developed the theory of relativity? Answer briefly.
    lead: The theory of relativity was developed by Albert
    expect: Einstein
  - <<: *fact
    name: water
    ask: Which two elements make up water? Answer briefly.
    lead: Water is made of hydrogen and
    expect: oxygen
  - <<: *fact
    name: bees
    ask: What sweet food do bees make? Answer briefly.
    lead: Bees collect nectar from flowers and turn it into
    expect: honey
  - <<: *fact
    name: madrid
    ask: Which language do people speak in Madrid? Answer briefly.
    lead: In Paris people speak French, and in Madrid they speak
    expect: Spanish
  - <<: *fact
    name: eiffel
    ask: In which city is the Eiffel Tower? Answer briefly.
    lead: The Eiffel Tower stands in the city of
    expect: Paris
  - <<: *fact
    name: pacific
    ask: Which is the largest ocean on Earth? Answer briefly.
    lead: The largest oceans on Earth are the Atlantic and the
    expect: Pacific
  - <<: *fact
    name: pyramids
    ask: In which country are the pyramids of Giza? Answer briefly.
    lead: The pyramids of Giza were built by the kings of ancient
    expect: Egypt
