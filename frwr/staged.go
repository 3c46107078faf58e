package frwr

// stagedRegions are those whose bind or invalidation waits for a Post, oldest first.
// It is a slice, since following the links of a list would slow each Post.
type stagedRegions struct {
	regions []*Region // from first on; nil where one was removed
	first   int
	len     int
}

func (s *stagedRegions) push(r *Region) {
	s.regions = append(s.regions, r)
	r.stagedAt = len(s.regions)
	s.len++
}

// remove does nothing to a region that is not staged.
func (s *stagedRegions) remove(r *Region) {
	if r.stagedAt != 0 {
		s.regions[r.stagedAt-1], r.stagedAt = nil, 0
		s.len--
		s.shrink()
	}
}

// oldest returns the first n, and moves them up to close any gaps between them.
func (s *stagedRegions) oldest(n int) []*Region {
	if len(s.regions)-s.first > s.len {
		end := s.first
		for found := 0; found < n; end++ {
			if s.regions[end] != nil {
				found++
			}
		}
		to := end
		for from := end - 1; from >= s.first; from-- {
			if r := s.regions[from]; r != nil {
				s.regions[to-1], r.stagedAt = r, to
				to--
			}
		}
		s.first = to
	}
	return s.regions[s.first:][:n]
}

// drop removes the first n of what oldest returned.
func (s *stagedRegions) drop(n int) {
	for _, r := range s.regions[s.first:][:n] {
		r.stagedAt = 0
	}
	s.first, s.len = s.first+n, s.len-n
	s.shrink()
}

// shrink keeps the slice within twice the length that it needs.
func (s *stagedRegions) shrink() {
	if len(s.regions) <= 2*s.len {
		return
	}
	rest := s.regions[s.first:]
	*s = stagedRegions{regions: s.regions[:0]}
	for _, r := range rest {
		if r != nil {
			s.push(r)
		}
	}
}
