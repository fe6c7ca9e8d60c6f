- messages:
    - role: system
      content: |-
        You are a patient tutor for school pupils. Use plain text, show each step and check the answer.
    - role: user
      content: |-
        A school play sold 240 tickets and took $2,315. Adults paid $12 and children paid $7. How many of each were sold?
    - role: assistant
      content: |-
        Let a be the number of adult tickets. The rest, 240 - a, went to children, so the takings give us this equation:

        12a + 7(240 - a) = 2315
        12a + 1680 - 7a = 2315
        5a = 635
        a = 127

        There were 127 adult tickets and 240 - 127 = 113 child tickets.

        Check: 127 × 12 = 1524 and 113 × 7 = 791, which add up to 2315.

        You can also see it without algebra. If everyone had paid the child price, the school would have collected $1,680. The extra $635 must have come from adults, each paying $5 more.
    - role: user
      content: |-
        ok next one. One hose fills a pool in 6 hours and another in 4 hours. The drain empties it in 12 hours. How long if both hoses are on and the drain is open? I got 5 but that's wrong
    - role: assistant
      content: |-
        It looks as though you averaged 6 and 4. Times can't be combined that way, but rates can, so ask what fraction of the pool changes in one hour.

        The first hose adds 1/6, the second adds 1/4, and the drain removes 1/12. Using twelfths:

        2/12 + 3/12 - 1/12 = 4/12 = 1/3

        One third of the pool fills each hour, so it takes 3 hours.

        To check, picture a pool holding 1,200 litres. In three hours the hoses deliver 600 and 900 litres while 300 litres drain away, leaving exactly 1,200.
- messages:
    - role: user
      content: |-
        Solve $\sqrt{2x+7} = x - 4$ and explain why one of my two answers was marked wrong.
    - role: assistant
      content: |-
        The principal square root is never negative, so any solution must satisfy $x \ge 4$. Squaring both sides gives

        $$
        \begin{aligned}
        2x + 7 &= x^2 - 8x + 16 \\
        0 &= x^2 - 10x + 9 \\
        0 &= (x - 1)(x - 9).
        \end{aligned}
        $$

        For $x = 9$, both sides of the original equation equal $5$. For $x = 1$, the left side is $3$ but the right side is $-3$. Squaring erased that difference in sign and introduced an extraneous root. The only solution is $\boxed{x = 9}$.
    - role: user
      content: |-
        Does something similar happen with $\log_2 x + \log_2(x-6) = 4$? And how about the inequality $\frac{x+1}{x-2} \le 2$?
    - role: assistant
      content: |-
        Yes. The logarithms require $x > 6$. Combining them yields $x(x-6) = 2^4$, which factors as $(x-8)(x+2) = 0$. We discard $-2$ because it lies outside the domain, leaving $x = 8$. Indeed, $\log_2 8 + \log_2 2 = 3 + 1$.

        In the inequality, the trap is multiplying by $x - 2$ without knowing its sign. Move everything to one side instead:

        $$\frac{x+1-2(x-2)}{x-2} = \frac{5-x}{x-2} \le 0.$$

        The quotient is negative when $x < 2$, positive between $2$ and $5$, zero at $5$, and negative beyond it. Since it is undefined at $2$, the solution set is $(-\infty, 2) \cup [5, \infty)$.
- messages:
    - role: user
      content: |-
        Equal squares are cut from the corners of a 24 cm by 15 cm sheet, and the sides are folded up to make an open box. Which cut gives the greatest volume?
    - role: assistant
      content: |-
        Let \(x\) be the side of each square in centimetres, with \(0 < x < 7.5\). The box has height \(x\) and a base measuring \(24 - 2x\) by \(15 - 2x\), so

        \[
        V(x) = x(24 - 2x)(15 - 2x) = 4x^3 - 78x^2 + 360x.
        \]

        **Find the critical points.** Differentiating term by term,

        \[
        V'(x) = 12x^2 - 156x + 360 = 12(x - 3)(x - 10).
        \]

        A 10 cm cut is impossible on a sheet only 15 cm wide, so the sole candidate is \(x = 3\).

        **Classify it.** The second derivative is \(V''(x) = 24x - 156\), and \(V''(3) = -84 < 0\), indicating a local maximum. Because the volume tends to zero at both ends of the interval, this maximum is also global.

        Cut squares of side **3 cm**. The resulting volume is \(3 \times 18 \times 9 = 486\ \text{cm}^3\).
    - role: user
      content: |-
        How much would I lose if I cut 2 mm too far?
    - role: assistant
      content: |-
        Very little, since the first derivative vanishes at the optimum. With \(h = 0.2\), the second-order Taylor approximation gives

        \[
        \Delta V \approx \tfrac{1}{2} V''(3)\,h^2 = -42 \times 0.04 = -1.68.
        \]

        The exact value is \(V(3.2) = 3.2 \times 17.6 \times 8.6 = 484.352\), a loss of \(1.648\ \text{cm}^3\), or roughly a third of one percent.
- messages:
    - role: user
      content: |-
        Evaluate $\int_0^\infty e^{-2x}\sin 3x\,dx$ and $\sum_{n=1}^\infty \frac{1}{n(n+2)}$, showing the method.
    - role: assistant
      content: |-
        ### The integral

        Call it $I$, and let $J$ be the corresponding integral with cosine in place of sine. Both converge absolutely, since their integrands are bounded in magnitude by $e^{-2x}$. Integrating by parts,

        $$I = \left[-\frac{1}{2}e^{-2x}\sin 3x\right]_0^\infty + \frac{3}{2}J = \frac{3}{2}J,$$

        $$J = \left[-\frac{1}{2}e^{-2x}\cos 3x\right]_0^\infty - \frac{3}{2}I = \frac{1}{2} - \frac{3}{2}I.$$

        Substitution gives $I = \frac{3}{4} - \frac{9}{4}I$, and hence $I = \frac{3}{13}$. As an independent check, Euler's formula identifies $I$ as the imaginary part of $\frac{1}{2-3i} = \frac{2+3i}{13}$.

        ### The series

        Decompose the general term into partial fractions:

        $$\frac{1}{n(n+2)} = \frac{1}{2}\left(\frac{1}{n} - \frac{1}{n+2}\right).$$

        Each negative fraction cancels a positive one two places later, so the partial sum telescopes to

        $$S_N = \frac{1}{2}\left(1 + \frac{1}{2} - \frac{1}{N+1} - \frac{1}{N+2}\right).$$

        The last two terms vanish in the limit, and therefore $\lim_{N \to \infty} S_N = \frac{3}{4}$.
- messages:
    - role: system
      content: |-
        Write rigorous proofs suitable for a first-year undergraduate.
    - role: user
      content: |-
        Prove that 9 divides 4^n + 15n - 1 for every positive integer n.
    - role: assistant
      content: |-
        We use induction. Write $f(n) = 4^n + 15n - 1$.

        *Base case.* We have $f(1) = 18$, a multiple of $9$.

        *Inductive step.* Suppose that $f(k) = 9m$ for some $k \ge 1$ and $m \in \mathbb{Z}$. Then $4^k = 9m - 15k + 1$, whence

        $$f(k+1) = 4(9m - 15k + 1) + 15k + 14 = 9(4m - 5k + 2).$$

        The bracketed expression is an integer, so $9 \mid f(k+1)$. The claim follows for all $n \in \mathbb{N}$. $\blacksquare$
    - role: user
      content: |-
        Two more: any 51 distinct integers from 1 to 100 include a coprime pair, and x^2 is continuous at 3, straight from the definition.
    - role: assistant
      content: |-
        **Coprime pair.** Partition the integers into the fifty sets $\{1,2\}, \{3,4\}, \dots, \{99,100\}$. By the pigeonhole principle, two of the chosen numbers belong to the same set and are thus consecutive. Any common divisor also divides their difference, which is $1$, so they are coprime. The bound cannot be improved: the fifty even numbers contain no such pair.

        **Continuity.** Let $\varepsilon > 0$ be given, and choose $\delta = \min(1, \varepsilon/7)$. Assume $|x - 3| < \delta$. Since $\delta \le 1$, we know that $2 < x < 4$, and consequently $|x + 3| < 7$. It follows that

        $$|x^2 - 9| = |x - 3| \cdot |x + 3| < 7\delta \le \varepsilon.$$

        As $\varepsilon$ was arbitrary, the function is continuous at $3$. Notice the two jobs that $\delta$ performs: the first restriction keeps one factor bounded, and the second makes the other factor small.
- messages:
    - role: user
      content: |-
        A bag holds 5 red, 4 blue and 3 green marbles. I draw three without replacement. What's the chance of one of each colour, and what is the distribution of the number of reds?
    - role: assistant
      content: |-
        Order doesn't matter, so there are C(12, 3) = 220 equally likely selections.

        For one of each colour, choose a red, a blue and a green independently: 5 × 4 × 3 = 60 selections. The probability is 60/220 = **3/11**, about 27.3%.

        Now let X count the reds. It has a hypergeometric distribution, because we take k of the 5 red marbles and 3 − k of the other 7:

        - P(X = 0) = 1 × 35 / 220 ≈ 0.159
        - P(X = 1) = 5 × 21 / 220 ≈ 0.477
        - P(X = 2) = 10 × 7 / 220 ≈ 0.318
        - P(X = 3) = 10 × 1 / 220 ≈ 0.045

        The counts 35, 105, 70 and 10 total 220, as they should. The mean is E[X] = (105 + 140 + 30)/220 = 1.25. Linearity of expectation gets there faster: each draw is red with probability 5/12, and three times that is 5/4.
    - role: user
      content: |-
        Would the variance change if I put each marble back?
    - role: assistant
      content: |-
        Yes, although the mean would not. With replacement, X is binomial and Var(X) = np(1 − p) = 35/48 ≈ 0.729.

        Without replacement, E[X²] = (105 + 280 + 90)/220 = 95/44, giving Var(X) = 95/44 − 25/16 = 105/176 ≈ 0.597. That is smaller by the finite population correction, (N − n)/(N − 1) = 9/11. Removing a red makes the next red less likely, and this negative correlation pulls the total toward its average.
- messages:
    - role: user
      content: |-
        Six typists were timed before and after a course, in words per minute. Before: 52, 61, 47, 58, 66, 55. After: 56, 63, 54, 57, 71, 62. Is the improvement significant at the 5% level?
    - role: assistant
      content: |-
        The same people were measured twice, so a paired t-test is appropriate. The null hypothesis is that the population mean difference μ is zero, against the two-sided alternative μ ≠ 0.

        | Typist | Before | After | Difference d | (d − 4)² |
        |:-------|-------:|------:|-------------:|---------:|
        | A | 52 | 56 | 4 | 0 |
        | B | 61 | 63 | 2 | 4 |
        | C | 47 | 54 | 7 | 9 |
        | D | 58 | 57 | −1 | 25 |
        | E | 66 | 71 | 5 | 1 |
        | F | 55 | 62 | 7 | 9 |
        | Total | 339 | 363 | 24 | 48 |

        1. Mean difference: 24 / 6 = 4.
        2. Sample variance: s² = 48 / 5 = 9.6, so s ≈ 3.098.
        3. Standard error: s / √6 ≈ 1.265.
        4. Test statistic: t = 4 / 1.265 ≈ 3.16, with 5 degrees of freedom.

        The critical value is 2.571. Our statistic exceeds it, so we **reject the null hypothesis** (p ≈ 0.025). A 95% confidence interval for the mean gain is 4 ± 2.571 × 1.265, or about 0.75 to 7.25 words per minute.

        Two cautions apply. The test assumes approximately normal differences, which six observations can hardly confirm. Also, without a control group, we cannot separate the effect of the course from ordinary practice or familiarity with the test.
- messages:
    - role: user
      content: |-
        A 2.0 kg block slides from rest down 5.0 m of a 30° ramp, with kinetic friction coefficient 0.20. Find its speed at the bottom. Take g = 9.8 m/s².
    - role: assistant
      content: |-
        Resolve the weight into components parallel and perpendicular to the slope. There is no acceleration perpendicular to it, so the normal force is

        $$N = mg\cos\theta = 19.6 \times 0.8660 \approx 16.97\ \mathrm{N}.$$

        Friction acts uphill with magnitude $\mu_k N \approx 3.395\ \mathrm{N}$, while gravity pulls downhill with $mg\sin\theta = 9.8\ \mathrm{N}$. By Newton's second law,

        $$a = \frac{9.8 - 3.395}{2.0} \approx 3.20\ \mathrm{m/s^2}.$$

        The acceleration is constant, so $v = \sqrt{2ad} \approx \sqrt{32.0} \approx 5.7\ \mathrm{m/s}$.

        Energy provides a check. Descending 2.5 m releases 49.0 J of potential energy, of which friction dissipates 17.0 J. The remaining 32.0 J is kinetic energy, matching $\frac{1}{2}mv^2$.
    - role: user
      content: |-
        It then runs onto a smooth floor at that speed and hits a spring with k = 400 N/m. How far does the spring compress, and how long is the contact?
    - role: assistant
      content: |-
        At maximum compression the block is momentarily at rest, and all its energy is stored in the spring:

        $$\tfrac{1}{2}kx^2 = 32.0\ \mathrm{J} \quad\Rightarrow\quad x = \sqrt{64.0/400} = 0.40\ \mathrm{m}.$$

        During contact the motion is simple harmonic, with angular frequency $\omega = \sqrt{k/m} \approx 14.1\ \mathrm{rad/s}$. Going in and coming back out takes half a period, so $t = \pi/\omega \approx 0.22\ \mathrm{s}$. A faster block would travel farther but leave after the same interval.
- messages:
    - role: user
      content: |-
        Diagonalize the matrix with rows (4, 1) and (2, 3), and use the result to get a formula for its nth power.
    - role: assistant
      content: |-
        The trace is $7$ and the determinant is $10$, so the characteristic polynomial is

        $$\det(A - \lambda I) = \lambda^2 - 7\lambda + 10 = (\lambda - 5)(\lambda - 2).$$

        For $\lambda = 5$, the equation $(A - 5I)\mathbf{v} = \mathbf{0}$ reduces to $v_2 = v_1$, giving the eigenvector $(1, 1)^\top$. For $\lambda = 2$, it becomes $2v_1 + v_2 = 0$, and we may take $(1, -2)^\top$. Eigenvectors belonging to distinct eigenvalues are linearly independent, so they form the columns of an invertible matrix:

        $$P = \begin{pmatrix} 1 & 1 \\ 1 & -2 \end{pmatrix}, \qquad P^{-1} = \frac{1}{3}\begin{pmatrix} 2 & 1 \\ 1 & -1 \end{pmatrix}.$$

        With $D = \operatorname{diag}(5, 2)$ we have $A = PDP^{-1}$. In a repeated product the inner factors cancel, leaving

        $$A^n = PD^nP^{-1} = \frac{1}{3}\begin{pmatrix} 2 \cdot 5^n + 2^n & 5^n - 2^n \\ 2 \cdot 5^n - 2^{n+1} & 5^n + 2^{n+1} \end{pmatrix}.$$

        Setting $n = 2$ produces the rows $(18, 7)$ and $(14, 11)$, in agreement with direct multiplication. For large $n$ the greater eigenvalue dominates, and almost every starting vector is turned toward the line $y = x$.
- messages:
    - role: user
      content: |-
        My triangular garden has sides of 7 m and 15 m meeting at 60 degrees. How much fence do I need, what's the area, and how big a circular pond could fit? No fancy notation please.
    - role: assistant
      content: |-
        Start with the missing side, c. The cosine rule extends Pythagoras to triangles without a right angle, and the cosine of 60 degrees is exactly one half:

        c^2 = 7^2 + 15^2 - 2 * 7 * 15 * 0.5 = 49 + 225 - 105 = 169

        The third side is 13 m, so you need 7 + 15 + 13 = 35 m of fence.

        The area is half the product of two sides times the sine of the angle between them:

        area = 0.5 * 7 * 15 * 0.8660 = 45.5 square metres, to one decimal place

        The largest circle touches all three sides. Imagine joining its centre to each corner. That splits the garden into three smaller triangles, each having one stretch of fence as its base and the radius as its height. Their areas add up to the whole, which means the radius equals twice the area divided by the perimeter:

        radius = 2 * 45.47 / 35, or about 2.60 m

        The pond could be roughly 5.2 m across. It would cover 21.2 square metres, just under half the garden, so you may prefer a smaller one with room to walk around it.
