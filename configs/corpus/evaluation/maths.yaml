- messages:
    - role: user
      content: |-
        At a pottery, 4% of bowls have a hidden crack. A tap test flags 90% of cracked bowls and 5% of sound ones. If a bowl is flagged, how likely is it to be cracked?
    - role: assistant
      content: |-
        Let $C$ be the event that the bowl is cracked and $F$ the event that it is flagged. A flag can arise in two ways, so the law of total probability gives

        $$P(F) = 0.90 \times 0.04 + 0.05 \times 0.96 = 0.036 + 0.048 = 0.084.$$

        By Bayes' theorem,

        $$P(C \mid F) = \frac{P(F \mid C)\,P(C)}{P(F)} = \frac{0.036}{0.084} = \frac{3}{7} \approx 0.429.$$

        The chance is about **43%**. If that seems low, picture a batch of 1,000 bowls. Forty are cracked, and the test catches 36 of them. It also raises a false alarm on 48 of the 960 good ones. Sound bowls are so common that even a small error rate supplies most of the reject pile.
    - role: user
      content: |-
        What if we test it again and it fails a second time?
    - role: assistant
      content: |-
        This is easiest in odds form. After one flag the odds of a crack are $3:4$. Each further flag multiplies them by the likelihood ratio $0.90/0.05 = 18$, giving $54:4$, or a probability of

        $$\frac{54}{54 + 4} = \frac{27}{29} \approx 0.931.$$

        That assumes the two results are independent given the bowl's true condition. If false alarms come from something permanent, such as an unusually thick base, the same bowls will fail repeatedly and the second test will tell you much less.
- messages:
    - role: system
      content: |-
        You are a patient numeracy tutor. Show your working in plain text, without LaTeX.
    - role: user
      content: |-
        I put 8,000 euros in an account paying 5% a year, compounded annually. What will I have after four years, and when will it double?
    - role: assistant
      content: |-
        Adding 5% is the same as multiplying by 1.05, and each year's interest is worked out on the new balance:

        Year 1: 8,000 x 1.05 = 8,400
        Year 2: 8,400 x 1.05 = 8,820
        Year 3: 8,820 x 1.05 = 9,261
        Year 4: 9,261 x 1.05 = 9,724.05

        You will have 9,724.05 euros. Simple interest would have paid 400 a year, or 1,600 in all, so the remaining 124.05 is interest earned on earlier interest.

        For doubling, we want the number of years n for which 1.05^n = 2. Taking logarithms brings the exponent down:

        n = ln(2) / ln(1.05) = 0.6931 / 0.04879, which is about 14.2.

        Because interest is credited only once a year, you will be slightly short after 14 years and pass 16,000 at the end of year 15. As a mental check, divide 72 by the percentage rate: 72 / 5 = 14.4, pleasingly close.
    - role: user
      content: |-
        Would 4.9% compounded monthly be better?
    - role: assistant
      content: |-
        Very slightly. Compare the two by finding what each does to your money over one full year. The monthly rate is 0.049 / 12, and it is applied twelve times:

        (1 + 0.049/12)^12 = 1.05012, to five decimal places.

        That is an effective annual rate of roughly 5.01%, worth about one extra euro in the first year. Any account fee would easily outweigh it.
- messages:
    - role: user
      content: |-
        A triangle has sides 10, 17 and 21. Find its area, its shortest altitude, and the radii of its inscribed and circumscribed circles.
    - role: assistant
      content: |-
        **Area.** With all three sides known, Heron's formula is the direct route. The semiperimeter is $s = (10 + 17 + 21)/2 = 24$, so

        $$K = \sqrt{s(s-a)(s-b)(s-c)} = \sqrt{24 \cdot 14 \cdot 7 \cdot 3} = \sqrt{7056} = 84.$$

        **Shortest altitude.** Base times height is the same whichever side we choose, so the shortest altitude falls on the longest side. From $\tfrac{1}{2} \cdot 21 \cdot h = 84$ we get $h = 8$.

        This offers a neat check. The altitude cuts the figure into two right triangles whose bases are $\sqrt{10^2 - 8^2} = 6$ and $\sqrt{17^2 - 8^2} = 15$, and these add up to 21 as they should.

        **Inradius.** Joining the incentre to the vertices makes three smaller triangles, each of height $r$. Summing their areas shows that $K = rs$, hence $r = 84/24 = 3.5$.

        **Circumradius.** Combining the sine rule with $K = \tfrac{1}{2}ab\sin C$ yields

        $$R = \frac{abc}{4K} = \frac{3570}{336} = \frac{85}{8} = 10.625.$$

        Notice that $10^2 + 17^2 = 389$ is less than $21^2 = 441$. The largest angle is therefore obtuse, and if you draw the circumscribed circle you will find that its centre lies outside the triangle.
- messages:
    - role: user
      content: |-
        Solve 23x = 5 (mod 84). I never understand the part where you run Euclid's algorithm backwards.
    - role: assistant
      content: |-
        The aim is to find a number that undoes multiplication by 23. First go forwards, dividing and keeping the remainders:

        84 = 3 * 23 + 15
        23 = 1 * 15 + 8
        15 = 1 * 8 + 7
        8 = 1 * 7 + 1

        We reached 1, so the numbers are coprime and an inverse exists. Each line is also a recipe for making its remainder out of two larger numbers. Going backwards just means using those recipes to eliminate 7, then 8, then 15:

        1 = 8 - 7
          = 8 - (15 - 8) = 2 * 8 - 15
          = 2 * (23 - 15) - 15 = 2 * 23 - 3 * 15
          = 2 * 23 - 3 * (84 - 3 * 23) = 11 * 23 - 3 * 84

        Multiples of 84 count as zero here, so 11 is the inverse of 23. Multiply both sides of your congruence by it to get x = 55 (mod 84).

        Check: 23 * 55 = 1265, and 1265 = 15 * 84 + 5.
    - role: user
      content: |-
        Thanks. Another from the same sheet: prove that n^5 - n is always divisible by 30.
    - role: assistant
      content: |-
        Factor it as n(n - 1)(n + 1)(n^2 + 1) and treat the primes 2, 3 and 5 separately.

        The first three factors are consecutive integers, so at least one is even and exactly one is a multiple of 3.

        Now consider the remainder of n on division by 5. If it is 0, 1 or 4, then 5 divides n, n - 1 or n + 1 respectively. If it is 2 or 3, then n^2 leaves remainder 4, and 5 divides the last factor.

        An integer divisible by several distinct primes is divisible by their product, which in this case is 30.
- messages:
    - role: user
      content: |-
        Diagonalise the matrix with rows (5, 2) and (2, 2), and use the result to find a formula for its nth power.
    - role: assistant
      content: |-
        Call the matrix $A$. Its trace is 7 and its determinant is 6, so the characteristic polynomial is

        \[ \det(A - \lambda I) = \lambda^2 - 7\lambda + 6 = (\lambda - 6)(\lambda - 1). \]

        For $\lambda = 6$, the equation $(A - 6I)v = 0$ reduces to $-x + 2y = 0$, and we may take $v_1 = (2, 1)^T$. For $\lambda = 1$ it reduces to $2x + y = 0$, giving $v_2 = (-1, 2)^T$. These vectors are perpendicular, as expected for a real symmetric matrix with distinct eigenvalues.

        Normalising them produces an orthogonal change of basis, whose inverse is simply its transpose:

        \[ Q = \frac{1}{\sqrt{5}} \begin{pmatrix} 2 & -1 \\ 1 & 2 \end{pmatrix}, \qquad D = \operatorname{diag}(6, 1), \qquad A = QDQ^T. \]

        When we multiply copies of $A$ together, every inner pair $Q^TQ$ cancels, leaving

        \[ A^n = QD^nQ^T = \frac{1}{5} \begin{pmatrix} 4 \cdot 6^n + 1 & 2 \cdot 6^n - 2 \\ 2 \cdot 6^n - 2 & 6^n + 4 \end{pmatrix}. \]

        Setting $n = 2$ gives rows $(29, 14)$ and $(14, 8)$, in agreement with direct multiplication.

        Geometrically, the map stretches the plane sixfold along $v_1$ and leaves the perpendicular direction alone. Apply it repeatedly to almost any vector and the result points ever more nearly along the line $y = x/2$. That observation is the basis of the power method for estimating a dominant eigenvector.
- messages:
    - role: user
      content: |-
        A theatre has 14 seats in its front row, and each row behind has 3 more than the one before. How many rows does it take to seat 500 people?
    - role: assistant
      content: |-
        The rows form an arithmetic progression, so row $k$ has $14 + 3(k - 1) = 3k + 11$ seats. Pairing the first row with the last, the second with the last but one, and so on, gives the capacity of $n$ rows:

        $$S_n = \frac{n\,(14 + 3n + 11)}{2} = \frac{n(3n + 25)}{2}.$$

        We want the smallest whole $n$ with $3n^2 + 25n \ge 1000$. Fourteen rows hold $7 \times 67 = 469$ people, which falls short, while fifteen hold $15 \times 35 = 525$.

        The theatre therefore needs **15 rows**. Its back row will have 56 seats, and a crowd of 500 leaves 25 places empty.
