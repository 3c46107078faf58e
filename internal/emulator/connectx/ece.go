package connectx

// eceVersion is the bits of an ECE word that name its version. What the others mean is
// the firmware's secret, so here they are only agreed on.
const eceVersion = 0xf << 28

// OfferECE returns the options that a new queue pair could have, to software that has
// named their version.
func (a *Adapter) OfferECE(asked uint32) uint32 { return a.acceptECE(asked | ^uint32(eceVersion)) }

func (a *Adapter) acceptECE(proposed uint32) uint32 {
	if (proposed^a.spec.ECE)&eceVersion != 0 {
		return 0
	}
	return proposed & a.spec.ECE
}

// AgreeECE turns on those of the proposed options that the adapter has, and returns all
// that are on. Zero changes nothing.
func (q *QP) AgreeECE(proposed uint32) uint32 {
	if proposed != 0 {
		q.context.ECE = q.adapter.acceptECE(proposed)
	}
	return q.context.ECE
}
