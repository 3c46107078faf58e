#include "go_asm.h"
#include "textflag.h"

#define OSHLD $1
#define OSHST $2
#define ST    $14

// func ring(bell *doorbell, burst uintptr)
TEXT ·ring(SB), NOSPLIT, $0-16
	MOVD bell+0(FP), R0
	MOVWU doorbell_count(R0), R1
	MOVD doorbell_last(R0), R2
	MOVD burst+8(FP), R3
	MOVD doorbell_record(R0), R4
	MOVD doorbell_source(R0), R5
	MOVD doorbell_mask(R0), R6
	MOVD (doorbell_register+register_address)(R0), R7
	MOVD (doorbell_register+register_half)(R0), R8
	EOR  R7, R8

	REVW R1, R1
	DMB  OSHST
	MOVW R1, (R4)
	DSB  ST
	CBZ  R3, word

block:
	// One instruction for each 64 bytes: that combines into one write most often.
	ADD    R2, R5, R9
	VLD4   (R9), [V0.D2, V1.D2, V2.D2, V3.D2]
	VST4.P [V0.D2, V1.D2, V2.D2, V3.D2], 64(R7)
	ADD    $const_blockSize, R2
	AND    R6, R2
	SUBS   $const_blockSize, R3
	BGT    block

flush:
	DSB  ST
	MOVD R8, (doorbell_register+register_address)(R0)
	RET

word:
	MOVD (R5)(R2), R9
	MOVD R9, (R7)
	B    flush

// func fenceStores()
TEXT ·fenceStores(SB), NOSPLIT, $0-0
	DMB OSHST
	RET

// func fenceLoads()
TEXT ·fenceLoads(SB), NOSPLIT, $0-0
	DMB OSHLD
	RET
