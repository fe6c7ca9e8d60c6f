# Prompts that a mixture of experts answers when the calibration text leaves some experts unreached.
# Each group gives every combination of a request and a subject, and the groups take turns.
- requests: ["Explain {} to a newcomer.", "Write a news report about {}.", "Write a poem about {}.", "Write a dialogue in which two people argue about {}.", "List ten facts about {}.", "Begin a short story that involves {}."]
  subjects: [tidal power, medieval guilds, jazz harmony, beekeeping, chess openings, polar expeditions, opera, cricket, sourdough, urban planning, Buddhist philosophy, film editing, textile dyes, the Bronze Age, sign languages, volcanoes]
- requests: ["Write the abstract of a research paper on {}.", "Write an exam question on {}, with its answer.", "Give the main equations and units of {}.", "Write a glossary for {}."]
  subjects: [protein folding, quantum optics, organic synthesis, plate tectonics, fluid dynamics, pharmacokinetics, cosmology, immunology, semiconductor design, population genetics, control theory, thermodynamics]
- requests: ["Draft a formal document on {}.", "Write a business email about {}.", "Make a table with figures and dates for {}.", "Write a checklist for {}."]
  subjects: [a patent licence, a lease dispute, quarterly earnings, a clinical trial, customs duties, an insurance claim, bond pricing, a hospital discharge, a building permit, a product recall]
- requests: ["Prove a theorem of {}, in LaTeX.", "Pose and solve a hard problem in {}, step by step.", "Work through a numerical example of {}."]
  subjects: [number theory, linear algebra, probability, topology, differential equations, combinatorics, group theory, trigonometry, Bayesian statistics, formal logic, complex analysis, long division]
- requests: ["Write a tokenizer in {}.", "Write an LRU cache with tests in {}.", "Write matrix multiplication in {}.", "Show a bug in {} code, its error message, and a diff that fixes it."]
  subjects: [Python, C, C++, Rust, Go, Java, TypeScript, Haskell, Lisp, Fortran, Bash, PHP, Swift, R, x86 assembly, CUDA, Verilog, Solidity]
- requests: ["Reply with nothing but a long example of {}.", "Write {} for an online shop.", "Write {} for a weather station."]
  subjects: [JSON, YAML, XML, CSV, SQL, HTML with CSS, SVG, a Dockerfile, a server log, a hex dump, regular expressions, BibTeX, ASCII art, emoji, a JSON function call, URLs and UUIDs]
- requests: ["请详细介绍{}。", "写一首关于{}的诗。", "写一篇关于{}的新闻报道。", "出一道关于{}的考题并解答。"]
  subjects: [唐代历史, 中医, 高速铁路, 川菜, 量子计算, 股票市场, 合同法, 文言文, 圍棋與書法, 二次函数]
- requests: ["{}について詳しく説明してください。", "{}についての短い物語を書いてください。", "{}に関するメールを敬語で書いてください。"]
  subjects: [江戸時代, 地震対策, 和食, 半導体, 年金制度, アニメ制作]
- requests: ["{}에 대해 자세히 설명해 주세요.", "{}에 관한 기사를 써 주세요.", "{}에 관한 시를 써 주세요."]
  subjects: [조선 왕조, 김치, 인공지능, 부동산 시장, 대중음악, 건강 보험]
- requests: ["Подробно раскрой тему «{}».", "Напиши рассказ на тему «{}».", "Напиши статтю українською на тему «{}»."]
  subjects: [космос, театр, математика, медицина, футбол, транспорт]
- requests: ["اشرح بالتفصيل {}.", "اكتب قصيدة عن {}.", "اكتب تقريرًا صحفيًا عن {}."]
  subjects: [علم الفلك, تاريخ الأندلس, الطاقة الشمسية, الخط العربي, التجارة الدولية, الصحراء]
- requests: ["{} के बारे में विस्तार से बताइए।", "{} पर एक कहानी लिखिए।", "{} पर एक समाचार लिखिए।"]
  subjects: [मानसून, संविधान, शास्त्रीय संगीत, खेती, अंतरिक्ष विज्ञान, रेलवे]
- requests: ["Explica en detalle {}.", "Escribe un cuento sobre {}.", "Redacta una noticia sobre {}."]
  subjects: [la cultura maya, la inflación, el flamenco, las vacunas, los derechos laborales, la selva amazónica]
- requests: ["Explique en détail {}.", "Écris un poème sur {}.", "Rédige une lettre officielle sur {}."]
  subjects: [la Révolution, la viticulture, l'énergie nucléaire, le droit fiscal, l'impressionnisme, la génétique]
- requests: ["Erkläre ausführlich das Thema {}.", "Schreibe ein Märchen zum Thema {}.", "Verfasse ein Gutachten zum Thema {}."]
  subjects: [Maschinenbau, Mietrecht, Barockmusik, Forstwirtschaft, Erkenntnistheorie, Datenschutz]
- requests: ["{}"]
  subjects:
    - Conte a história das grandes navegações portuguesas.
    - Spiega come si restaura un affresco del Rinascimento.
    - Leg uit hoe dijken en polders werken.
    - Opisz życie i odkrycia Mikołaja Kopernika.
    - İstanbul'un tarihini ayrıntılı olarak anlat.
    - Hãy giải thích cách trồng lúa nước ở đồng bằng sông Cửu Long.
    - Jelaskan bagaimana gunung berapi terbentuk di Indonesia.
    - Eleza umuhimu wa misitu kwa maisha ya binadamu.
    - Kerro, miten revontulet syntyvät.
    - Magyarázd el, hogyan működik a szív.
    - Berätta om vikingarnas handelsresor.
- requests: ["{}"]
  subjects:
    - อธิบายวิธีทำต้มยำกุ้งอย่างละเอียด
    - Εξήγησε πώς λειτουργούσε η αθηναϊκή δημοκρατία.
    - הסבר כיצד פועלת התפלת מי ים.
    - دربارهٔ شعر حافظ توضیح بده.
    - বাংলাদেশের নদী নিয়ে একটি রচনা লেখো।
    - தமிழ் இலக்கிய வரலாற்றை விளக்குக.
    - భారతదేశంలో వ్యవసాయం గురించి వివరించండి.
    - اردو شاعری کی تاریخ بیان کریں۔
    - მომიყევი ქართული ღვინის ისტორია.
    - ስለ ኢትዮጵያ ታሪክ አብራራ።
